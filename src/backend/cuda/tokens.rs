//! From logits to tokens, and from tokens to embeddings, with little or no traffic to the host. See
//! `kernels/shortlist.cu` and `kernels/embed.cu`.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::Zeroable;

use super::{
    allocation::Allocation,
    arguments::*,
    buffer::{Buffer, Index},
    device::Device,
    kernel::Kernel,
    matrix::Matrix,
    queue::Launch,
};
use crate::token::{Shortlist, Tail, TailRequest, TokenId};

/// A row gets a block of `shortlist` for each this many tokens, up to `SHORTLIST_SLICES`.
const SLICE_TOKENS: usize = 8 * PEAKS;

/// `ShortlistArguments` has the shapes of these.
pub struct Tokens {
    device: Arc<Device>,
    peaks: Allocation,
    /// `options`, and then `penalized`.
    requests: Allocation,
    shortlists: Allocation,
}

impl Tokens {
    pub fn new(device: &Arc<Device>) -> Self {
        let [peaks, requests, shortlists] = [(); 3].map(|()| Allocation::empty(device));
        Self { device: Arc::clone(device), peaks, requests, shortlists }
    }

    /// Fills in the logits and the peaks of `arguments`.
    fn find_peaks(&mut self, logits: &Buffer, arguments: ShortlistArguments) -> ShortlistArguments {
        let arguments = ShortlistArguments {
            logits: logits.address(),
            peaks: self.peaks.reserve(logits.rows * PEAKS * size_of::<TokenLogit>()),
            vocabulary: logits.width as u64,
            ..arguments
        };
        let shared_bytes = PEAK_THREADS * size_of::<TokenLogit>();
        let launch = Launch::new(
            Kernel::FindPeaks,
            [PEAKS / 32, logits.rows, 1],
            PEAK_THREADS,
            shared_bytes,
        );
        // SAFETY: the peaks were given their room, and any shortlists by the caller.
        unsafe { self.device.queue().push(launch, &arguments) };
        arguments
    }

    pub fn choose_best(&mut self, logits: &Buffer, tokens: &Index, first: usize) {
        assert!(first + logits.rows <= tokens.values.len());
        let best = tokens.memory.address() + (first * size_of::<u32>()) as u64;
        let arguments = self.find_peaks(logits, ShortlistArguments { best, ..Zeroable::zeroed() });
        let launch = Launch::new(Kernel::BestTokens, [logits.rows, 1, 1], 32, 0);
        // SAFETY: there is a place for each row's token.
        unsafe { self.device.queue().push(launch, &arguments) };
    }

    pub fn embed(&self, embedding: &Matrix, tokens: &Index, moves: &Index, out: &Buffer) {
        let pairs = moves.values.as_chunks().0;
        let fits = |&[place, row]: &[u32; 2]| {
            (place as usize) < tokens.values.len() && (row as usize) < out.rows
        };
        assert!(pairs.iter().all(fits) && out.width == embedding.inputs);
        let arguments = EmbedArguments {
            weights: embedding.memory.address(),
            tokens: tokens.memory.address(),
            moves: moves.memory.address(),
            out: out.address(),
            codebook: embedding.codebook(),
            vocabulary: embedding.outputs as u32,
            width: out.width as u32,
        };
        let grid = [out.width.div_ceil(ROW_THREADS), pairs.len(), 1];
        let launch =
            Launch::new(Kernel::Embed, grid, ROW_THREADS, 0).variant(embedding.format as usize);
        // SAFETY: the moves were checked, and `choose_best` gives only tokens of the vocabulary.
        unsafe { self.device.queue().push(launch, &arguments) };
    }

    pub fn shortlists(
        &mut self,
        logits: &Buffer,
        requests: &[Option<TailRequest>],
    ) -> Result<Vec<Option<Shortlist>>> {
        let (options, penalized) = self.upload_requests(requests, logits.width);
        let out = self.shortlists.reserve(logits.rows * size_of::<ShortlistRow>());
        let arguments = self.find_peaks(
            logits,
            ShortlistArguments { options, penalized, out, ..Zeroable::zeroed() },
        );
        let slices = logits.width.div_ceil(SLICE_TOKENS).min(SHORTLIST_SLICES);
        let launch = Launch::new(Kernel::Shortlist, [slices, logits.rows, 1], PEAKS, PEAKS / 8);
        // SAFETY: each row has its peaks, any request, and room for its shortlist.
        unsafe { self.device.queue().push(launch, &arguments) };

        let mut rows = vec![ShortlistRow::zeroed(); logits.rows];
        self.shortlists.read(0, &mut rows)?;
        let shortlist = |(row, request): (&ShortlistRow, &Option<TailRequest>)| {
            let entries = row.entries.get(..row.count as usize)?;
            let total = |term: fn(&TailSums) -> f32| {
                row.tails[..slices].iter().map(|sums| f64::from(term(sums))).sum()
            };
            let tail = request.as_ref().map(|_| Tail {
                count: logits.width - entries.len(),
                weight: total(|sums| sums.weight),
                sum: total(|sums| sums.sum),
                squares: total(|sums| sums.squares),
            });
            let entries = entries.iter().map(|entry| (TokenId(entry.token), entry.logit));
            Some(Shortlist { tail, ..Shortlist::new(entries.collect(), row.floor)? })
        };
        Ok(rows.iter().zip(requests).map(shortlist).collect())
    }

    /// Returns the addresses of the options and of the penalised tokens, or nulls if no row asks.
    fn upload_requests(
        &mut self,
        requests: &[Option<TailRequest>],
        vocabulary: usize,
    ) -> (u64, u64) {
        let (options_bytes, words) =
            (requests.len() * size_of::<TailOptions>(), vocabulary.div_ceil(32));
        let address = self.requests.reserve(options_bytes + requests.len() * words * 4);
        if requests.iter().all(Option::is_none) {
            return (0, 0);
        }
        let options = Vec::from_iter(requests.iter().map(|request| match *request {
            Some(TailRequest { factors, scale, .. }) => {
                TailOptions { is_wanted: 1, factors, scale }
            }
            None => Zeroable::zeroed(),
        }));
        let mut penalized = vec![0u32; requests.len() * words];
        for (bits, request) in penalized.chunks_mut(words).zip(requests) {
            for token in request.iter().flat_map(|request| &request.penalized) {
                bits[token.index() / 32] |= 1 << (token.index() % 32);
            }
        }
        self.requests.write(&[bytemuck::cast_slice(&options), &penalized[..]].concat());
        (address, address + options_bytes as u64)
    }
}
