//! How far the download or the load has come. A terminal shows a bar; the log and `/health` ask.

use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};

/// There is one model in a process, and one terminal.
static CURRENT: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// The task lasts until the bar is dropped. `counts` is an indicatif template.
pub fn begin(task: &'static str, length: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}"));
    let bar = ProgressBar::new(length).with_style(style.expect("templates are constants"));
    let bar = bar.with_message(task).with_finish(ProgressFinish::AndClear);
    *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.downgrade());
    bar
}

pub fn current() -> Option<String> {
    let bar = CURRENT.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.upgrade()?;
    Some(format!("{}: {}%", bar.message(), (100 * bar.position()).checked_div(bar.length()?)?))
}
