//! Runs one step: draft, forward pass, sample and verify. What goes into a step is the engine's choice.

mod drafter;
mod dry_run;
mod model_worker;
mod step;

pub use self::{
    dry_run::StepLimits,
    model_worker::ModelWorker,
    step::{Drafts, Fault, KvCopies, KvTable, Outcome, Scoring, Span, Step, Worker, contain},
};
