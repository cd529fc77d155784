//! A place that log lines go to. Writing a line never waits for a reader, so a pipe that nobody
//! reads, or a paused terminal, holds up no request.

use std::{
    fs::File,
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

/// Lines that may wait for a slow reader. Further ones are dropped, and counted.
const BACKLOG: usize = 4096;
/// How long the process waits for a slow reader before it exits.
const LAST_WAIT: Duration = Duration::from_secs(1);

pub enum LogSink {
    /// A regular file has no reader to wait for, and keeps each line even if the process is killed.
    File(File),
    /// Anything else is written by a thread of its own.
    Queue(SyncSender<Vec<u8>>, Arc<LineCounts>),
}

#[derive(Default)]
pub struct LineCounts {
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

impl LogSink {
    pub fn standard_error() -> io::Result<Self> {
        #[cfg(unix)]
        if let Ok(descriptor) = std::os::fd::AsFd::as_fd(&io::stderr()).try_clone_to_owned() {
            return Self::file(descriptor.into());
        }
        Self::queue(io::stderr())
    }

    pub fn file(file: File) -> io::Result<Self> {
        if file.metadata()?.is_file() { Ok(Self::File(file)) } else { Self::queue(file) }
    }

    fn queue(mut output: impl Write + Send + 'static) -> io::Result<Self> {
        let (sender, lines) = mpsc::sync_channel::<Vec<u8>>(BACKLOG);
        let counts = Arc::new(LineCounts::default());
        let sink = Self::Queue(sender, Arc::clone(&counts));
        thread::Builder::new().name("log".to_owned()).spawn(move || {
            for line in lines {
                let _ = output.write_all(&line);
                let has_caught_up = counts.waiting.fetch_sub(1, Relaxed) == 1;
                if has_caught_up && let dropped @ 1.. = counts.dropped.swap(0, Relaxed) {
                    tracing::warn!("{dropped} log lines were dropped, because they were not read");
                }
            }
        })?;
        Ok(sink)
    }

    /// Gives the lines that are still waiting a moment to be read.
    pub fn finish(&self) {
        let Self::Queue(_, counts) = self else { return };
        let deadline = Instant::now() + LAST_WAIT;
        while counts.waiting.load(Relaxed) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Each call takes one whole line.
impl Write for &LogSink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match *self {
            LogSink::File(file) => (&*file).write_all(line)?,
            LogSink::Queue(sender, counts) => {
                counts.waiting.fetch_add(1, Relaxed);
                if sender.try_send(line.to_vec()).is_err() {
                    counts.dropped.fetch_add(1, Relaxed);
                    counts.waiting.fetch_sub(1, Relaxed);
                }
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
