//! A device, with the scratch buffers that all layers on it share.

use std::{mem, ops::Range};

use anyhow::Result;

use crate::{
    backend::{Backend, Memory, Norm, Residual, ResidualEntry},
    token::{Shortlist, TailRequest, TokenId},
};

pub struct Workspace<B: Backend> {
    pub backend: B,
    pub buffers: Buffers<B>,
    pub mover: Mover<B>,
    /// The width of a hidden state.
    pub hidden: usize,
}

/// Activations, all `[rows, ..]`. Each op gives its output buffer the shape that it needs.
pub struct Buffers<M: Memory> {
    /// A sub-block's input.
    pub normed: M::Buffer,
    /// A sub-block's output.
    pub update: M::Buffer,
    spare_update: M::Buffer,
    pub low_rank: M::Buffer,
    pub queries: M::Buffer,
    pub keys: M::Buffer,
    pub values: M::Buffer,
    pub attended: M::Buffer,
    /// For an MTP head: the token embeddings, and in `joined` their concatenation with the hidden
    /// states.
    pub embedded: M::Buffer,
    pub joined: M::Buffer,
    /// Some rows of another buffer.
    pub picked: M::Buffer,
    logits: M::Buffer,
    best_tokens: M::Index,
}

pub fn empty_residual<M: Memory>(memory: &M) -> Residual<M> {
    let [streams, mixing, collapsed] = [(); 3].map(|()| memory.buffer(0, 1));
    Residual { streams, mixing, collapsed }
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: B, hidden: usize) -> Self {
        let empty = || backend.buffer(0, 1);
        let buffers = Buffers {
            normed: empty(),
            update: empty(),
            spare_update: empty(),
            low_rank: empty(),
            queries: empty(),
            keys: empty(),
            values: empty(),
            attended: empty(),
            embedded: empty(),
            joined: empty(),
            picked: empty(),
            logits: empty(),
            best_tokens: backend.index(),
        };
        let mover = Mover { host: Vec::new(), moves: backend.index() };
        Self { backend, buffers, mover, hidden }
    }

    /// Computes a sub-block's normed input from the residual, with no earlier output to add first.
    pub fn enter(&mut self, residual: &mut Residual<B>, entry: &ResidualEntry<B>) {
        self.backend.boundary(residual, None, entry, &mut self.buffers.normed);
    }

    /// Writes the last sub-block's output to the residual, and reads the next one's input.
    pub fn cross(&mut self, residual: &mut Residual<B>, entry: &ResidualEntry<B>) {
        let Buffers { update, normed, .. } = &mut self.buffers;
        self.backend.boundary(residual, Some(update), entry, normed);
    }

    /// Like `cross`, after the last layer. `out` gets the normed hidden states.
    pub fn exit(
        &mut self,
        residual: &mut Residual<B>,
        exit: &ResidualEntry<B>,
        out: &mut B::Buffer,
    ) {
        self.backend.boundary(residual, Some(&self.buffers.update), exit, out);
    }

    pub fn norm_update(&mut self, norm: &Norm<B>) {
        let Buffers { update, spare_update, .. } = &mut self.buffers;
        self.backend.norm(&[(update, norm)], spare_update);
        mem::swap(update, spare_update);
    }

    /// Projects some `rows` of `hidden` by an LM head. With a `sketch` of it, only the best few
    /// logits of each row are worked out.
    pub fn logits(
        &mut self,
        hidden: &B::Buffer,
        rows: impl ExactSizeIterator<Item = usize>,
        lm_head: &B::Matrix,
        sketch: Option<&mut B::Sketch>,
    ) -> Logits<'_, B> {
        let Self { backend, buffers: Buffers { picked, logits, best_tokens, .. }, mover, .. } =
            self;
        let count = rows.len();
        backend.reshape(picked, count, self.hidden);
        mover.copy(backend, hidden, rows.zip(0..), picked);
        match sketch {
            Some(sketch) => backend.project_for_argmax(picked, lm_head, sketch, logits),
            None => backend.project(picked, [lm_head], [logits]),
        }
        Logits { backend, buffer: logits, rows: count, best_tokens }
    }
}

/// Rows of logits on the device. Reading them waits for it.
pub struct Logits<'a, B: Backend> {
    backend: &'a mut B,
    buffer: &'a B::Buffer,
    rows: usize,
    best_tokens: &'a mut B::Index,
}

impl<B: Backend> Logits<'_, B> {
    /// The best tokens of each row, which are far cheaper to fetch than the row. Where a row has
    /// none, use `read`.
    pub fn shortlists(
        &mut self,
        tail_request: impl Fn(usize) -> Option<TailRequest>,
    ) -> Result<Vec<Option<Shortlist>>> {
        self.backend.shortlists(self.buffer, tail_request)
    }

    /// Writes each row's best token to `tokens`, from place `first` on, without waiting.
    pub fn choose_best(&mut self, tokens: &mut B::Index, first: usize) {
        self.backend.choose_best(self.buffer, tokens, first);
    }

    pub fn best_tokens(self) -> Result<Vec<TokenId>> {
        self.backend.write_index(self.best_tokens, &vec![0; self.rows]);
        self.backend.choose_best(self.buffer, self.best_tokens, 0);
        Ok(self.backend.read_index(self.best_tokens)?.iter().copied().map(TokenId).collect())
    }

    /// `[rows, vocabulary]`
    pub fn read(&mut self, rows: Range<usize>) -> Result<&[f32]> {
        self.backend.read(self.buffer, rows)
    }
}

/// Copies rows between buffers on the device, by a list that the host makes.
pub struct Mover<M: Memory> {
    host: Vec<u32>,
    moves: M::Index,
}

impl<M: Memory> Mover<M> {
    /// Each of `moves` is a row of `from`, and the row of `to` that it replaces.
    pub fn copy(
        &mut self,
        memory: &M,
        from: &M::Buffer,
        moves: impl IntoIterator<Item = (usize, usize)>,
        to: &mut M::Buffer,
    ) {
        memory.copy_rows(from, self.upload(memory, moves), to);
    }

    pub fn upload(
        &mut self,
        memory: &M,
        moves: impl IntoIterator<Item = (usize, usize)>,
    ) -> &M::Index {
        self.host.clear();
        self.host
            .extend(moves.into_iter().flat_map(|(source, target)| [source as u32, target as u32]));
        memory.write_index(&mut self.moves, &self.host);
        &self.moves
    }
}
