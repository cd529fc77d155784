//! The progress of the model's download and load. A terminal shows it as a bar; the log and
//! `/health` poll [`current`].

use std::{
    borrow::Cow,
    sync::{Mutex, MutexGuard, PoisonError},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};

/// Tasks nest, and the innermost is last. The list is global because a process has one model and
/// one terminal.
static TASKS: Mutex<Vec<WeakProgressBar>> = Mutex::new(Vec::new());

/// Begins a task of `length` units, which lasts until the bar is dropped. `counts` is an indicatif
/// template for the figures after the bar, such as `{pos}/{len}`.
pub fn begin(task: impl Into<Cow<'static, str>>, length: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}"));
    let bar = ProgressBar::new(length).with_style(style.expect("templates are constants"));
    track(bar.with_message(task).with_finish(ProgressFinish::AndClear))
}

/// Begins a task of unknown length. It draws no bar, but [`current`] reports it.
pub fn announce(task: impl Into<Cow<'static, str>>) -> ProgressBar {
    track(ProgressBar::hidden().with_message(task))
}

/// The innermost running task, such as "downloading: 40%".
pub fn current() -> Option<String> {
    let bar = tasks().iter().rev().find_map(WeakProgressBar::upgrade)?;
    let percent = bar.length().and_then(|length| (100 * bar.position()).checked_div(length));
    Some(percent.map_or(bar.message(), |percent| format!("{}: {percent}%", bar.message())))
}

fn track(bar: ProgressBar) -> ProgressBar {
    let mut tasks = tasks();
    tasks.retain(|task| task.upgrade().is_some());
    tasks.push(bar.downgrade());
    bar
}

fn tasks() -> MutexGuard<'static, Vec<WeakProgressBar>> {
    TASKS.lock().unwrap_or_else(PoisonError::into_inner)
}
