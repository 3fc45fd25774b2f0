//! Readers against brute force: ask every question again after each change, and see whose answer
//! differs.

use std::collections::{BTreeMap, BTreeSet};

use davit_properties::check_paused;
use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::cache::{
    Query,
    properties::{
        APPS, Contents, Edit, Event as StoreEvent, NAMESPACES, World, any_event, any_key, contents,
    },
};

const READERS: [&str; 3] = ["x", "y", "z"];

#[derive(Clone, Debug)]
enum Question {
    Get(Key),
    /// Those whose label is, or is not, an app.
    List(Option<&'static str>, Option<(bool, &'static str)>),
    Indexed(&'static str),
}

impl Question {
    async fn ask(&self, cx: &SyncContext, cache: &Cache) -> Contents {
        let query = match self {
            Self::Get(key) => return contents(cx.get(cache, key).as_slice()),
            Self::List(namespace, label) => {
                let selector =
                    label.map(|(equal, app)| format!("app{}{app}", if equal { "=" } else { "!=" }));
                let labels = selector.unwrap_or_default().parse().unwrap();
                Query {
                    namespace: namespace.map(String::from),
                    labels,
                    ..Query::default()
                }
            }
            Self::Indexed(app) => with_app(app),
        };
        contents(&cx.list(cache, &query).await.unwrap())
    }

    fn answer(&self, objects: &Contents) -> Contents {
        let mut answer = objects.clone();
        answer.retain(|key, state| match self {
            Self::Get(wanted) => key == wanted,
            Self::List(namespace, label) => {
                namespace.is_none_or(|namespace| namespace == key.namespace())
                    && label.is_none_or(|(equal, app)| equal == (state.app == app))
            }
            Self::Indexed(app) => state.app == *app,
        });
        answer
    }
}

/// What the syncs of one key do from now on.
#[derive(Clone, Debug, Default)]
struct Program {
    questions: Vec<Question>,
    fails: bool,
}

#[derive(Clone, Debug)]
enum Step {
    Event(StoreEvent),
    Run(&'static str, Program),
}

fn any_step() -> impl Strategy<Value = Step> {
    let (app, maybe) = (
        || select(&APPS[..]),
        proptest::option::of(select(&NAMESPACES[..])),
    );
    let question = prop_oneof![
        3 => any_key().prop_map(Question::Get),
        2 => (maybe, proptest::option::weighted(0.8, (any::<bool>(), app())))
            .prop_map(|(namespace, label)| Question::List(namespace, label)),
        2 => app().prop_map(Question::Indexed),
    ];
    let program = (vec(question, 0..3), proptest::bool::weighted(0.25));
    prop_oneof![
        3 => any_event().prop_map(Step::Event),
        1 => (select(&READERS[..]), program)
            .prop_map(|(name, (questions, fails))| Step::Run(name, Program { questions, fails })),
    ]
}

/// The program of each key, and the answers that its last sync got.
type Runs = BTreeMap<String, (Program, Vec<Contents>)>;

struct Readers {
    rig: Rig,
    informer: Arc<Informer>,
    runs: Arc<Mutex<Runs>>,
    world: World,
}

impl Readers {
    /// Each question takes `pace` ms.
    async fn start(pace: u64) -> Self {
        let (informer, runs) = (informer(Vec::new()), Arc::new(Mutex::new(Runs::new())));
        let cache = Cache::new("read", vec![informer.clone()]).with_index("app", by_app);
        let (watch, shared) = (
            Watch::new(cache.clone()).trigger(Trigger::Readers),
            runs.clone(),
        );
        let spec = spec(move |cx, _| {
            let (cache, runs) = (cache.clone(), shared.clone());
            async move {
                let (program, mut answers) = (runs.lock()[cx.key().name()].0.clone(), Vec::new());
                for question in &program.questions {
                    answers.push(question.ask(&cx, &cache).await);
                    pass(pace).await;
                }
                runs.lock().get_mut(cx.key().name()).unwrap().1 = answers;
                if program.fails { failure() } else { DONE }
            }
        });
        let rig = Rig::start(
            spec.watch(watch)
                .workers(2)
                .rate_limiter(backoff_from(HOUR)),
        );
        settle().await;
        Self {
            rig,
            informer,
            runs,
            world: World::default(),
        }
    }

    fn take(&mut self, step: &Step) {
        match step {
            Step::Event(event) => self.world.play(event, self.informer.store()),
            Step::Run(name, program) => {
                self.runs.lock().entry((*name).into()).or_default().0 = program.clone();
                self.rig.add(name);
            }
        }
    }
}

#[test]
fn a_change_syncs_exactly_the_keys_that_would_now_read_something_else() {
    check_paused(300, vec(any_step(), 0..40), async |steps| {
        let mut readers = Readers::start(0).await;
        let mut asked = BTreeMap::<&str, Vec<Question>>::new();
        for mut step in steps {
            // A label that appears only in an object's deletion also wakes a reader, although no
            // answer changes.
            if let Step::Event(StoreEvent::Watched(Edit::Delete { app, .. })) = &mut step {
                *app = None;
            }
            let before = readers.world.objects.clone();
            readers.take(&step);
            let differs = |question: &Question| {
                question.answer(&before) != question.answer(&readers.world.objects)
            };
            let expected: BTreeSet<&str> = match &step {
                Step::Event(_) => asked
                    .iter()
                    .filter(|(_, answers)| answers.iter().any(differs))
                    .map(|(name, _)| *name)
                    .collect(),
                Step::Run(name, program) => {
                    asked.entry(name).or_default().retain(|_| program.fails);
                    asked
                        .entry(name)
                        .or_default()
                        .extend(program.questions.clone());
                    [*name].into()
                }
            };
            settle().await;
            let synced = readers.rig.take(|(key, ..)| key.name().into());
            assert_eq!(
                synced.split_whitespace().collect::<BTreeSet<_>>(),
                expected,
                "after {step:?}"
            );
        }
    });
}

#[test]
fn however_changes_fall_among_its_reads_a_key_ends_up_having_read_the_last_state() {
    check_paused(
        300,
        (1..4_u64, vec((any_step(), 0..4_u64), 0..40)),
        async |(pace, steps)| {
            let mut readers = Readers::start(pace).await;
            for (step, pause) in steps {
                readers.take(&step);
                pass(pause).await;
            }
            pass(1000).await;
            for (name, (program, answers)) in readers.runs.lock().iter() {
                let expected: Vec<_> = program
                    .questions
                    .iter()
                    .map(|question| question.answer(&readers.world.objects))
                    .collect();
                assert_eq!(*answers, expected, "of {name}");
            }
        },
    );
}
