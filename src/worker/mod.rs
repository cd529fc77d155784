//! Runs one step: draft, forward pass, sample and verify. What goes into a step is the engine's choice.

mod draft_model;
mod dry_run;
mod encoder_worker;
mod model_worker;
mod mtp_drafter;
mod step;

pub use self::{
    draft_model::{CATCH_UP_ROWS, DraftModel},
    dry_run::StepLimits,
    encoder_worker::{ENCODER_ROWS, EncoderWorker},
    model_worker::ModelWorker,
    step::{Drafts, Fault, KvCopies, KvTable, Outcome, Scoring, Span, Step, Worker, contain},
};
