//! `docs/tutorial.md`, word for word. A block's language says what a reader does with it.

use super::{Shell, repository};
use crate::support::{Cluster, Process};

#[tokio::test]
async fn the_tutorial_ends_with_an_edited_controller_swapped_in() {
    let Some(_installed) = Cluster::shared() else {
        return;
    };
    let page = std::fs::read_to_string(repository("docs/tutorial.md")).unwrap();
    let shell = Shell::new();
    let mut first_terminal = None;
    // What the second terminal remembers from one command to the next.
    let mut state = String::new();

    for block in page.split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        let mut lines = text.lines().peekable();
        match language {
            "sh" | "console" => {
                while let Some(line) = lines.next() {
                    let command = if language == "sh" {
                        line
                    } else {
                        line.strip_prefix("$ ").unwrap()
                    };
                    let script = format!("{state}{command}");
                    if command.starts_with("host dev ") {
                        first_terminal = Some(shell.start(command));
                    } else if command.starts_with("cd ") || command.starts_with("source ") {
                        state = script + "\n";
                    } else if let Some(answer) =
                        lines.next_if(|line| language == "console" && !line.starts_with("$ "))
                    {
                        shell.prints(&script, answer).await;
                    } else {
                        shell.run(&script).await;
                    }
                }
            }
            "text" => {
                for line in lines {
                    first_terminal.as_ref().unwrap().shows(line).await;
                }
            }
            "diff" => {
                let [file, old] =
                    ["--- ", "-"].map(|prefix| lines.next().unwrap().strip_prefix(prefix).unwrap());
                let new = Vec::from_iter(lines.map(|line| line.strip_prefix('+').unwrap()));
                shell.edit(file, old, &new.join("\n"));
            }
            "rust" => lines.for_each(|line| {
                assert!(shell.read("greeter/src/lib.rs").contains(line), "{line}")
            }),
            _ => panic!("what does a reader do with a block of {language:?}?"),
        }
    }

    let terminal = first_terminal.unwrap();
    assert!(!terminal.host.logged(&[" swapped ", "previous="]).is_empty());
    assert!(
        terminal.host.logged(&["warning"]).is_empty(),
        "the project builds without warnings"
    );
    shell
        .refuses(
            "host dev greeter --local-cluster",
            1,
            &["another `host dev", "stop it"],
        )
        .await;

    let (children, kubeconfig) = (
        Process::children_of(terminal.host.pid()),
        shell.path("greeter/.davit/kubeconfig"),
    );
    let private_file = kubeconfig.canonicalize().unwrap();
    assert!(
        children
            .iter()
            .any(|child| child.command.contains("kube-apiserver"))
    );
    terminal.press_control_c().await;
    crate::support::eventually("its children to end", async || {
        !children.iter().any(Process::is_alive)
    })
    .await;
    assert!(!private_file.exists() && !kubeconfig.is_symlink());
}
