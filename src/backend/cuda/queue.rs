//! The launch queue, which turns repeated passes into CUDA graphs.
//!
//! Ops append launches to the queue, and it is sent when the host next calls the driver. Positions,
//! page tables and expert choices live in GPU memory, so two decode steps with the same number of
//! rows usually queue the same launches, byte for byte. The second time that a list of launches is
//! seen, it is captured as a graph, and from then on it costs one driver call.
//!
//! A graph is replayed only if its launches and arguments equal the queue's, so it can never use a
//! stale pointer, and the model needs to know nothing of graphs.

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{
    result::{self, DriverError},
    sys,
};

use super::{driver::Handles, kernel::Kernel, tuning::Tuning};
use crate::backend::profile::Profile;

const MIN_GRAPH_LAUNCHES: usize = 3;
/// Bounds the lists of launches that are kept, and so their graphs: about 60 passes of Xing4.0.
const MAX_REMEMBERED_BYTES: usize = 16 << 20;

/// A launch, apart from its arguments.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Launch {
    kernel: usize,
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
        let (grid, block) = (self.grid.map(|n| n as u32).into(), (self.threads as u32, 1, 1));
        let (function, arguments) =
            (handles.functions[self.kernel], &mut [arguments.as_ptr().cast_mut().cast()]);
        // SAFETY: the caller of `push` promised that the arguments suit the kernel. Their memory is
        // alive, since an `Allocation` sends the queue and waits before it is freed.
        unsafe {
            result::launch_kernel(
                function,
                grid,
                block,
                self.shared_bytes as u32,
                handles.stream,
                arguments,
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
    /// Launches since the last wait.
    pub pending: usize,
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
        if !launch.grid.contains(&0) {
            let launch = Launch { argument_bytes: size_of::<A>(), ..launch };
            self.words.extend_from_slice(bytemuck::cast_slice(&[launch]));
            self.words.extend_from_slice(bytemuck::cast_slice(std::slice::from_ref(arguments)));
            self.counts.launches += 1;
            self.pending += 1;
        }
    }

    pub(super) fn discard(&mut self) {
        self.words.clear();
    }

    pub(super) fn send(&mut self, handles: &Handles, tuning: &Tuning) -> Result<(), DriverError> {
        let is_long = launches(&self.words).nth(MIN_GRAPH_LAUNCHES - 1).is_some();
        let result = match &mut self.profile {
            Some(profile) => time_each(&self.words, handles, profile),
            None if is_long && self.rows <= tuning.graph_rows => self.send_as_graph(handles),
            None => start_all(&self.words, handles),
        };
        self.discard();
        result
    }

    fn send_as_graph(&mut self, handles: &Handles) -> Result<(), DriverError> {
        let Some(index) = self.seen.iter().rposition(|(words, _)| *words == self.words) else {
            while self.seen.iter().map(|(words, _)| size_of_val(&words[..])).sum::<usize>()
                > MAX_REMEMBERED_BYTES
            {
                self.seen.remove(0);
            }
            self.seen.push((self.words.clone(), None));
            return start_all(&self.words, handles);
        };
        let (words, graph) = self.seen.remove(index);
        let Some(graph) = graph.or_else(|| Graph::capture(&words, handles).ok()) else {
            // The capture probably ran out of memory, so free the other graphs.
            self.seen.clear();
            return start_all(&words, handles);
        };
        // SAFETY: the graph is the launches in the queue.
        unsafe { result::graph::launch(graph.0, handles.stream) }?;
        self.seen.push((words, Some(graph)));
        self.counts.graph_launches += 1;
        Ok(())
    }
}

struct Graph(sys::CUgraphExec);

impl Graph {
    fn capture(words: &[u64], handles: &Handles) -> Result<Self, DriverError> {
        // SAFETY: the stream is valid, and nothing but launches happens during the capture.
        unsafe {
            result::stream::begin_capture(
                handles.stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            )?;
            let launched = start_all(words, handles);
            let graph = result::stream::end_capture(handles.stream)?;
            let executable = launched
                .and_then(|()| result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0)));
            result::graph::destroy(graph)?;
            executable.map(Self)
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours. The driver keeps one that is running until it is done.
        let _ = unsafe { result::graph::exec_destroy(self.0) };
    }
}

/// Launches the kernels with an event between each two. So each kernel's time includes the gap
/// before it.
fn time_each(words: &[u64], handles: &Handles, profile: &mut Profile) -> Result<(), DriverError> {
    if words.is_empty() {
        return Ok(());
    }
    let new_event = |_| result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT);
    let events: Vec<_> = (0..=launches(words).count()).map(new_event).collect::<Result<_, _>>()?;
    // SAFETY: each event is recorded before it is read, and destroyed last.
    unsafe {
        result::event::record(events[0], handles.stream)?;
        for ((launch, arguments), &after) in launches(words).zip(&events[1..]) {
            launch.start(arguments, handles)?;
            result::event::record(after, handles.stream)?;
        }
        result::event::synchronize(events[events.len() - 1])?;
        for ((launch, _), pair) in launches(words).zip(events.windows(2)) {
            let total = profile.entry(launch.label()).or_default();
            total.seconds += f64::from(result::event::elapsed(pair[0], pair[1])?) / 1e3;
            total.weight_bytes += launch.weight_bytes;
            total.calls += 1;
        }
        events.into_iter().try_for_each(|event| result::event::destroy(event))
    }
}
