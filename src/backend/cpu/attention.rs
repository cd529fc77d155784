//! Shares attention out among the threads, by queries and, where that is not fine enough, by split-KV.
//!
//! A context is cut into *splits*. Each split has its own softmax, and the splits are merged in
//! order. In prefill, a task usually runs all splits for its queries. In decode, several tasks share
//! them, so that one context keeps all threads busy. The result is the same to the bit either way.

use std::{cell::RefCell, ops::Range};

use super::{
    kernels::attention::{HeadShape, Layout, Query, Results, SOFTMAX_VECTORS, clear, splits},
    kv_cache::KvCache,
    machine::Machine,
    simd::MAX_LANES,
    view::MatrixView,
};
use crate::backend::{
    host::{KvSpan, Rows},
    memory::Memory,
    operands::Batch,
    scratch::Scratch,
};

/// The most values in `AttentionScratch::partials`. Further groups are not shared between tasks.
const MAX_PARTIAL_VALUES: usize = 1 << 25;
/// Bounds the queries and results of a group, which must stay in the L2 cache beside a chunk.
const GROUP_BYTES: usize = 384 << 10;
const MAX_GROUP_BUNDLES: usize = 16;
/// With this many tasks for each thread, a slow thread delays the others little.
const TASKS_PER_THREAD: usize = 8;
/// The columns of a bundle that one task merges.
const MERGED_COLUMNS: usize = 64;

thread_local! {
    static MERGED: RefCell<Scratch<f32>> = RefCell::default();
}

/// Which query heads read which columns of the KV cache. MLA is the case of one KV head.
pub struct KvSharing<F> {
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    /// Gives a KV head's key columns and value columns.
    pub columns: F,
    pub shape: HeadShape,
    pub scale: f32,
    pub window: Option<usize>,
}

/// Attention's working memory, which is reused from layer to layer.
#[derive(Default)]
pub struct AttentionScratch {
    groups: Vec<QueryGroup>,
    /// A group's number, and some of its splits.
    tasks: Vec<(usize, Range<usize>)>,
    /// For each group that a second region merges and writes out, `[splits, bundles, result]`.
    partials: Scratch<f32>,
}

/// Some queries of one sequence that share a KV head, and one rounding of its keys and values.
struct QueryGroup {
    kv_head: usize,
    /// A query is numbered `row * KvSharing::group + head`, counting only this KV head's heads.
    queries: Range<usize>,
    /// The end of the last query's context.
    end: usize,
    splits: usize,
    /// Its place in `partials`, if it has one.
    partials: Option<usize>,
}

impl AttentionScratch {
    /// `query(row, head)` gives a query's two parts, and `out` becomes `[rows, heads, value]`. Row `i` of both
    /// is row `rows[i]` of the batch.
    pub fn attend<'q>(
        &mut self,
        machine: &mut Machine,
        query: impl Fn(usize, usize) -> [&'q [f32]; 2] + Sync,
        sharing: KvSharing<impl Fn(usize) -> (Range<usize>, Range<usize>) + Sync>,
        (batch, rows): (&Batch<impl Memory<Index = Vec<u32>>>, &[usize]),
        cache: &KvCache,
        out: &mut Rows,
    ) {
        let _lap = machine.profiler.lap("attention");
        let Machine { pool, kernels, .. } = machine;
        let KvSharing { kv_heads, group: heads, columns, shape, scale, window } = sharing;
        let layout = Layout::new(shape, kernels.lanes());
        let (lanes, result_len) = (layout.lanes, layout.result_values());
        self.cut_groups(batch, rows, [kv_heads, heads], group_bundles(layout) * lanes);
        // A short context has too few splits to keep the threads busy, so its queries are cut finer.
        let splits_in_all: usize = self.groups.iter().map(|group| group.splits).sum();
        if splits_in_all * group_bundles(layout).min(heads.div_ceil(lanes)) <= pool.threads() {
            self.cut_groups(batch, rows, [kv_heads, heads], lanes);
        }
        let all_splits =
            Vec::from_iter(splits(self.groups.iter().map(|group| group.end).fold(0, usize::max)));
        self.cut_tasks(&all_splits, layout, pool.threads());
        let Self { groups, tasks, partials } = self;

        out.reshape(rows.len(), kv_heads * heads * shape.value);
        let (out, partials_view) = (MatrixView::from(out), MatrixView::flat(partials));
        let place = |group: &QueryGroup, query: usize| {
            let number = group.queries.start + query;
            (number / heads, group.kv_head * heads + number % heads)
        };
        // Writes some `columns` of the output of one bundle's queries.
        let write = |group: &QueryGroup, bundle: usize, columns: Range<usize>, result: &[f32]| {
            let mut outs: [&mut [f32]; MAX_LANES] = Default::default();
            let own = bundle * lanes..group.queries.len().min((bundle + 1) * lanes);
            for (own_out, query) in outs.iter_mut().zip(own.clone()) {
                let (row, head) = place(group, query);
                let columns = head * shape.value + columns.start..head * shape.value + columns.end;
                // SAFETY: each query has its own place, and each task its own columns of that.
                *own_out = unsafe { out.part(row..row + 1, columns) }.into_first_row();
            }
            kernels.finish(result, &mut outs[..own.len()]);
        };

        pool.run(tasks.len(), |task| {
            let (group, own_splits) = (&groups[tasks[task].0], tasks[task].1.clone());
            let query = |(row, head): (usize, usize)| Query {
                parts: query(row, head),
                visible: batch.visible(rows[row]).within(window).positions,
            };
            let picked =
                Vec::from_iter((0..group.queries.len()).map(|index| query(place(group, index))));
            let history = batch.visible(rows[place(group, picked.len() - 1).0]);
            let positions =
                picked[0].visible.start..group.end.min(all_splits[own_splits.end - 1].end);
            let head = cache.head(columns(group.kv_head), KvSpan { positions, ..history }, scale);
            let results_len = picked.len().div_ceil(lanes) * result_len;
            let at = group.partials.map(|start| start + own_splits.start * results_len);
            let own_splits = &all_splits[own_splits];
            if let Some(at) = at {
                // SAFETY: each split of a group has its own place.
                let mut own =
                    unsafe { partials_view.part(0..1, at..at + own_splits.len() * results_len) };
                return kernels.attend(&head, &picked, own_splits, Results::Apart(own.row_mut(0)));
            }
            MERGED.with_borrow_mut(|merged| {
                merged.reserve(results_len);
                let merged = &mut merged[..results_len];
                kernels.attend(&head, &picked, own_splits, Results::Merged(merged));
                for (bundle, result) in merged.chunks_exact(result_len).enumerate() {
                    write(group, bundle, 0..shape.value, result);
                }
            });
        });

        let shared = groups.iter().filter_map(|group| Some((group, group.partials?)));
        let bundles = shared.flat_map(|(group, start)| {
            (0..group.bundles(lanes)).map(move |bundle| (group, start, bundle))
        });
        let (bundles, parts) = (Vec::from_iter(bundles), shape.value.div_ceil(MERGED_COLUMNS));
        pool.run(bundles.len() * parts, |task| {
            let ((group, start, bundle), first) =
                (bundles[task / parts], task % parts * MERGED_COLUMNS);
            let columns = first..shape.value.min(first + MERGED_COLUMNS);
            MERGED.with_borrow_mut(|merged| {
                merged.reserve(result_len);
                let merged = &mut merged[..(SOFTMAX_VECTORS + columns.len()) * lanes];
                clear(merged, lanes);
                for split in 0..group.splits {
                    let result =
                        &partials[start + (split * group.bundles(lanes) + bundle) * result_len..];
                    let (softmax, sums) = result.split_at(SOFTMAX_VECTORS * lanes);
                    kernels.merge_split(
                        merged,
                        softmax,
                        &sums[columns.start * lanes..columns.end * lanes],
                    );
                }
                write(group, bundle, columns, merged);
            });
        });
    }

    /// Makes groups of up to `most` queries.
    fn cut_groups(
        &mut self,
        batch: &Batch<impl Memory<Index = Vec<u32>>>,
        rows: &[usize],
        [kv_heads, heads]: [usize; 2],
        most: usize,
    ) {
        self.groups.clear();
        let mut start = 0;
        // Rows of a sequence can share a group, unless a selection gives each its own cache rows.
        for sequence in
            rows.chunk_by(|&a, &b| batch.tables[a] == batch.tables[b] && batch.selection.is_none())
        {
            let all = start..start + sequence.len() * heads;
            for queries in all.clone().step_by(most).map(|first| first..all.end.min(first + most)) {
                let end = batch.visible(rows[(queries.end - 1) / heads]).positions.end;
                let group = |kv_head| QueryGroup {
                    kv_head,
                    queries: queries.clone(),
                    end,
                    splits: splits(end).count(),
                    partials: None,
                };
                self.groups.extend((0..kv_heads).map(group));
            }
            start = all.end;
        }
    }

    /// The tasks come longest group first, and shrink towards the end, so that the threads finish together.
    fn cut_tasks(&mut self, all_splits: &[Range<usize>], layout: Layout, threads: usize) {
        let work = |group: &QueryGroup| group.bundles(layout.lanes) * group.end;
        self.groups.sort_by_key(|group| std::cmp::Reverse(work(group)));
        let total: usize = self.groups.iter().map(work).sum();
        let most_work = if threads == 1 { total } else { total / (TASKS_PER_THREAD * threads) };
        self.tasks.clear();
        let mut used = 0;
        for (index, group) in self.groups.iter_mut().enumerate() {
            let bundles = group.bundles(layout.lanes);
            let partials_len = group.splits * bundles * layout.result_values();
            if work(group) <= most_work
                || group.splits == 1
                || used + partials_len > MAX_PARTIAL_VALUES
            {
                self.tasks.push((index, 0..group.splits));
                continue;
            }
            (group.partials, used) = (Some(used), used + partials_len);
            let mut end = group.splits;
            for first in (0..group.splits).rev() {
                if first == 0
                    || bundles * (all_splits[end - 1].end - all_splits[first - 1].start) > most_work
                {
                    self.tasks.push((index, first..end));
                    end = first;
                }
            }
        }
        self.partials.reserve(used);
    }
}

/// The most bundles in a group. The kernel takes them two at a time.
fn group_bundles(layout: Layout) -> usize {
    let bundle_bytes = size_of::<f32>() * (layout.bundle_words() + 2 * layout.result_values());
    (GROUP_BYTES / bundle_bytes / 2 * 2).clamp(2, MAX_GROUP_BUNDLES)
}

impl QueryGroup {
    fn bundles(&self, lanes: usize) -> usize {
        self.queries.len().div_ceil(lanes)
    }
}
