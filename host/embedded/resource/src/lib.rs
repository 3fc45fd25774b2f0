//! Writes a greeting into the status of each @Kind@.

pub mod resource;

use davit_guest::{Crd, prelude::*};

davit_guest::export!(setup);

const NAME: &str = "@name@";

type Object = resource::@Kind@;

/// Declares what the controller watches and what it may do. The host refuses anything else.
pub fn setup(_: &Setup) -> Result<Component> {
    let controller = Controller::for_each(NAME, Watch::all(), sync);
    Ok(Component::from(controller.writes_status::<Object>()).crd(Crd::of::<Object>()))
}

/// Runs for each object at the start, when it changes and after a swap. An error is retried.
fn sync(cx: &Context, mut object: Object) -> Result<Action> {
    let name = &object.spec.name;
    let greeting = format!("Hello, {name}!");
    let ready = cx.condition(&object, "Ready", true, "Greeted", "The greeting is written");

    // Writes nothing if nothing has changed.
    let changed = cx.modify_status(&mut object, |object| {
        let status = object.status.get_or_insert_default();
        status.greeting = greeting.clone();
        status.conditions.set(ready);
    })?;
    if changed {
        info!(greeting; "greeted");
    }
    Ok(Action::Done)
}

#[cfg(test)]
mod tests;
