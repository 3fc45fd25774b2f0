//! `host compile`.

use std::sync::Arc;

use super::load::offline_namespace;
use crate::{
    Builder, Error, components::SetupRunner, config, environment::Environment, sources::fetch_once,
};

/// Compiles each component into the cache folder, without running it. Returns the components'
/// names, each with its digest or with why it failed.
pub async fn compile(builder: &Builder) -> Result<Vec<(String, Result<String, String>)>, Error> {
    let options = &builder.options;
    options.validate()?;
    let environment = Arc::new(Environment::of_command(options, offline_namespace(options)));
    let (runner, mut results) = (SetupRunner::new(environment.clone())?, Vec::new());
    for config in config::resolve(&builder.desired).await? {
        let compile = async {
            let content = fetch_once(&config, &environment).await?;
            let loaded = runner.engine().load(content.wasm, &content.digest).await;
            loaded.map_err(|error| format!("{}: {error}", config.source))?;
            Ok(content.digest.to_string())
        };
        let result = compile.await;
        results.push((config.name, result));
    }
    // At the end, since a full cache drops earlier code for later code.
    for (_, result) in &mut results {
        if let Ok(digest) = result
            && !runner.engine().is_cached(digest).await
        {
            *result = Err(
                "it compiles, but the cache has not kept it; see --cache-dir and --cache-size"
                    .into(),
            );
        }
    }
    Ok(results)
}
