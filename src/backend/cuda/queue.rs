//! The launch queue, which turns repeated passes into CUDA graphs.
//!
//! Ops append launches to the queue, and it is sent when the host next calls the driver. Positions,
//! page tables and expert choices live in GPU memory, so two decode steps with the same number of
//! rows usually queue the same launches, byte for byte. The second time that a list of launches is
//! seen, it is captured as a graph, and from then on it costs one driver call.
//!
//! A graph is replayed only if its launches and arguments equal the queue's, so it can never use a
//! stale pointer, and the model needs to know nothing of graphs.

use std::ptr;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode};

use super::{driver::Handles, kernel::Kernel, libcuda::*, tuning::Tuning};
use crate::backend::profile::Profile;

const MIN_GRAPH_LAUNCHES: usize = 3;
/// Bounds the lists of launches that are kept, and so their graphs: about 50 passes of Xing4.0.
const MAX_REMEMBERED_BYTES: usize = 16 << 20;

/// A launch, apart from its arguments.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Launch {
    kernel: usize,
    variant: usize,
    grid: [usize; 3],
    threads: usize,
    shared_bytes: usize,
    argument_bytes: usize,
    /// For the profile: the first matrix's outputs and inputs, and the bytes of weights read.
    matrix: [usize; 2],
    weight_bytes: usize,
}

impl Launch {
    pub fn new(kernel: Kernel, grid: [usize; 3], threads: usize, shared_bytes: usize) -> Self {
        Self { kernel: kernel as usize, grid, threads, shared_bytes, ..Self::zeroed() }
    }

    /// Chooses among `Kernel::variants`.
    pub fn variant(self, variant: usize) -> Self {
        Self { variant, ..self }
    }

    /// Tells the profile which matrix the launch reads.
    pub fn reading(self, matrix: [usize; 2], weight_bytes: usize) -> Self {
        Self { matrix, weight_bytes, ..self }
    }

    fn label(&self) -> String {
        match (Kernel::ALL[self.kernel].name(), self.matrix) {
            (name, [0, 0]) => name.to_owned(),
            (name, [outputs, inputs]) => format!("{name} {outputs}x{inputs}"),
        }
    }

    fn start(&self, arguments: &[u64], handles: &Handles) -> Result<(), DriverError> {
        let ([x, y, z], threads) = (self.grid.map(|n| n as u32), self.threads as u32);
        let (function, shared_bytes) =
            (handles.functions[self.kernel][self.variant], self.shared_bytes as u32);
        let (list, extra) = (&mut arguments.as_ptr().cast_mut().cast(), ptr::null_mut());
        // SAFETY: the caller of `push` promised that the arguments suit the kernel. Their memory is
        // alive, since an `Allocation` sends the queue and waits before it is freed.
        unsafe {
            cuLaunchKernel(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared_bytes,
                handles.stream,
                list,
                extra,
            )
        }
    }
}

/// Running totals, for tests.
#[derive(Clone, Copy, Default)]
pub struct QueueCounts {
    pub launches: usize,
    pub graph_launches: usize,
    pub bytes_read_back: usize,
}

#[derive(Default)]
pub struct LaunchQueue {
    /// The queued launches, each a `Launch` followed by its kernel's argument struct.
    words: Vec<u64>,
    /// The rows of the current pass. A large pass, as in prefill, does not become a CUDA graph: it
    /// seldom repeats, and its kernels run long enough to hide the launch overhead.
    pub rows: usize,
    /// Earlier lists of launches, with graphs for those that were seen twice. The most recently
    /// used is last.
    seen: Vec<(Vec<u64>, Option<Graph>)>,
    /// Set once a capture has failed. No graphs are made after that.
    has_capture_failed: bool,
    /// The launches in `words`.
    pub unsent: usize,
    /// What the driver has been given since the last wait. A graph counts as one launch.
    pub in_flight: usize,
    /// While this is set, launches are dropped.
    pub is_dry_run: bool,
    pub counts: QueueCounts,
    /// While this is set, no graphs are used, and each launch is timed into it.
    pub profile: Option<Profile>,
}

fn launches(mut words: &[u64]) -> impl Iterator<Item = (&Launch, &[u64])> {
    std::iter::from_fn(move || {
        let launch: &Launch =
            bytemuck::from_bytes(bytemuck::cast_slice(words.split_off(..size_of::<Launch>() / 8)?));
        Some((launch, words.split_off(..launch.argument_bytes / 8)?))
    })
}

fn start_all(words: &[u64], handles: &Handles) -> Result<(), DriverError> {
    launches(words).try_for_each(|(launch, arguments)| launch.start(arguments, handles))
}

impl LaunchQueue {
    /// # Safety
    /// `arguments` must be the kernel's own struct, and with this grid the kernel must access only
    /// live allocations.
    pub unsafe fn push<A: Pod>(&mut self, launch: Launch, arguments: &A) {
        if !self.is_dry_run && !launch.grid.contains(&0) {
            let launch = Launch { argument_bytes: size_of::<A>(), ..launch };
            self.words.extend_from_slice(bytemuck::cast_slice(&[launch]));
            self.words.extend_from_slice(bytemuck::cast_slice(std::slice::from_ref(arguments)));
            self.counts.launches += 1;
            self.unsent += 1;
        }
    }

    pub(super) fn discard(&mut self) {
        self.words.clear();
        self.unsent = 0;
    }

    pub(super) fn send(&mut self, handles: &Handles, tuning: &Tuning) -> Result<(), DriverError> {
        let may_be_graph = self.unsent >= MIN_GRAPH_LAUNCHES
            && self.rows <= tuning.graph_rows
            && !self.has_capture_failed;
        let result = if let Some(profile) = &mut self.profile {
            time_each(&self.words, handles, profile)
        } else if let Some(graph) = may_be_graph.then(|| self.graph(handles)).flatten() {
            self.in_flight += 1;
            self.counts.graph_launches += 1;
            // SAFETY: the graph is the launches in the queue.
            unsafe { cuGraphLaunch(graph, handles.stream) }
        } else {
            self.in_flight += self.unsent;
            start_all(&self.words, handles)
        };
        self.discard();
        result
    }

    /// The graph of the queued launches, unless they are seen for the first time.
    fn graph(&mut self, handles: &Handles) -> Option<CUgraphExec> {
        let Some(index) = self.seen.iter().rposition(|(words, _)| *words == self.words) else {
            while self.seen.iter().map(|(words, _)| size_of_val(&words[..])).sum::<usize>()
                > MAX_REMEMBERED_BYTES
            {
                self.seen.remove(0);
            }
            self.seen.push((self.words.clone(), None));
            return None;
        };
        let (words, graph) = self.seen.remove(index);
        match graph.map_or_else(|| Graph::capture(&words, handles), Ok) {
            Ok(graph) => {
                let executable = graph.0;
                self.seen.push((words, Some(graph)));
                Some(executable)
            }
            // If a launch itself is at fault, it fails again outside the graph, and that is reported.
            Err(error) => {
                tracing::warn!("CUDA graphs are now off, which slows decoding: {error}");
                self.has_capture_failed = true;
                self.seen.clear();
                None
            }
        }
    }
}

struct Graph(CUgraphExec);

impl Graph {
    fn capture(words: &[u64], handles: &Handles) -> Result<Self, DriverError> {
        // SAFETY: the stream is valid, and nothing but launches happens during the capture.
        unsafe {
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            cuStreamBeginCapture_v2(handles.stream, mode)?;
            let launched = start_all(words, handles);
            let graph = output(|graph| cuStreamEndCapture(handles.stream, graph))
                .map_err(|error| launched.err().unwrap_or(error))?;
            let executable =
                launched.and_then(|()| output(|made| cuGraphInstantiateWithFlags(made, graph, 0)));
            cuGraphDestroy(graph)?;
            executable.map(Self)
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours. The driver keeps one that is running until it is done.
        let _ = unsafe { cuGraphExecDestroy(self.0) };
    }
}

/// Launches the kernels with an event between each two. So each kernel's time includes the gap
/// before it.
fn time_each(words: &[u64], handles: &Handles, profile: &mut Profile) -> Result<(), DriverError> {
    if words.is_empty() {
        return Ok(());
    }
    // SAFETY: each event is recorded before it is read, and destroyed last.
    unsafe {
        let new_event = |_| output(|event| cuEventCreate(event, 0));
        let events: Vec<_> =
            (0..=launches(words).count()).map(new_event).collect::<Result<_, _>>()?;
        cuEventRecord(events[0], handles.stream)?;
        for ((launch, arguments), &after) in launches(words).zip(&events[1..]) {
            launch.start(arguments, handles)?;
            cuEventRecord(after, handles.stream)?;
        }
        cuEventSynchronize(events[events.len() - 1])?;
        for ((launch, _), pair) in launches(words).zip(events.windows(2)) {
            let total = profile.entry(launch.label()).or_default();
            let milliseconds = output(|elapsed| cuEventElapsedTime(elapsed, pair[0], pair[1]))?;
            total.seconds += f64::from(milliseconds) / 1e3;
            total.weight_bytes += launch.weight_bytes;
            total.calls += 1;
        }
        events.into_iter().try_for_each(|event| cuEventDestroy_v2(event))
    }
}
