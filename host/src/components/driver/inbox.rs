//! How the driver's tasks report to it.

use davit_core::task::{self, Task};
use tokio::sync::mpsc;
use tracing::Instrument;

use crate::components::{
    revision::load::LoadUpdate,
    rollout::{messages::Event, probation::Verdict, shadow::Hold},
};

const CAPACITY: usize = 8;

pub(super) enum Message {
    Load(LoadUpdate),
    Record(Box<Event>),
    Verdict(Verdict),
    ShadowRunEnded(Option<Box<Hold>>),
}

/// A task of the driver. Dropping it ends the task.
pub(super) struct Subtask {
    /// Comes with each of its messages.
    pub(super) id: u64,
    _task: Task,
}

pub(super) struct Inbox {
    sender: mpsc::Sender<(u64, Message)>,
    receiver: mpsc::Receiver<(u64, Message)>,
    last_id: u64,
}

pub(crate) struct Outbox {
    id: u64,
    sender: mpsc::Sender<(u64, Message)>,
}

impl Inbox {
    pub(super) fn new() -> Self {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        Self {
            sender,
            receiver,
            last_id: 0,
        }
    }

    pub(super) fn spawn<F>(&mut self, work: impl FnOnce(Outbox) -> F) -> Subtask
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.last_id += 1;
        let (id, sender) = (self.last_id, self.sender.clone());
        Subtask {
            id,
            _task: task::spawn(work(Outbox { id, sender }).in_current_span()),
        }
    }

    pub(super) async fn next(&mut self) -> (u64, Message) {
        let message = self.receiver.recv().await;
        message.expect("the inbox holds a sender")
    }
}

impl Outbox {
    pub(crate) async fn load_changed(&self, update: LoadUpdate) {
        self.send(Message::Load(update)).await;
    }

    pub(crate) async fn verdict(&self, verdict: Verdict) {
        self.send(Message::Verdict(verdict)).await;
    }

    pub(super) async fn shadow_run_ended(&self, hold: Option<Hold>) {
        self.send(Message::ShadowRunEnded(hold.map(Box::new))).await;
    }

    pub(super) async fn record(&self, event: Event) {
        self.send(Message::Record(Box::new(event))).await;
    }

    async fn send(&self, message: Message) {
        // The driver has ended, and is about to drop this task.
        let _ = self.sender.send((self.id, message)).await;
    }
}
