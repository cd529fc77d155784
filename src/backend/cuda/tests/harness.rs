//! Runs each op on the same random operands, whatever the back end.

use super::*;

pub struct Harness<B> {
    pub experts_place: ExpertsPlace,
    pub has_shared_expert: bool,
    pub unrotated_tail: usize,
    pub window: Option<usize>,
    /// The positions whose rows are bulk rows, in either sequence.
    pub bulk: Range<usize>,
    /// A row whose value in the KV cache gets a NaN.
    pub spoilt_row: Option<usize>,
    pub backend: B,
    pub rng: Rng,
}

impl<B: Backend> Harness<B> {
    pub fn new(backend: B) -> Self {
        Self {
            backend,
            rng: Rng::with_seed(1),
            experts_place: ExpertsPlace::Device,
            has_shared_expert: true,
            unrotated_tail: 0,
            window: None,
            bulk: 0..0,
            spoilt_row: None,
        }
    }

    pub fn index(&self, values: impl IntoIterator<Item = usize>) -> B::Index {
        let mut index = self.backend.index();
        self.backend
            .write_index(&mut index, &Vec::from_iter(values.into_iter().map(|value| value as u32)));
        index
    }

    /// Random activations that int8 holds exactly, so that tolerances need no room for their
    /// quantisation.
    pub fn input(&mut self, rows: usize, width: usize) -> B::Buffer {
        let scales = Vec::from_iter(
            (0..(rows * width).div_ceil(32)).map(|_| f32::from(self.rng.u8(1..4)) / 128.0),
        );
        let code = |i: usize| if i % 32 == 5 { 127 } else { self.rng.i8(-127..=127) };
        let values = (0..rows * width)
            .map(code)
            .enumerate()
            .map(|(i, code)| f32::from(code) * scales[i / 32]);
        let bytes = Vec::from_iter(values.flat_map(f32::to_le_bytes)).into();
        let table = HostMatrix { format: Format::F32, rows, columns: width, bytes };
        let mut buffer = self.empty();
        self.backend.upload_rows(&table, 1, &mut buffer);
        buffer
    }

    fn spoil(&mut self, buffer: &mut B::Buffer, rows: usize) {
        let Some(row) = self.spoilt_row else { return };
        let mut values = self.read(buffer, rows);
        let width = values.len() / rows;
        values[row * width + 3] = f32::NAN;
        self.backend.upload_rows(&HostMatrix::from_f32(&values, width), 1, buffer);
    }

    pub fn empty(&self) -> B::Buffer {
        self.backend.buffer(0, 1)
    }

    pub fn vector(&mut self, len: usize, mean: f32, deviation: f32) -> B::Vector {
        self.backend.load_vector(
            random_values(&mut self.rng, len).iter().map(|x| mean + deviation * x).collect(),
        )
    }

    pub fn norm(&mut self, len: usize) -> Norm<B> {
        Norm { weight: self.vector(len, 1.0, 0.2), epsilon: 1e-6 }
    }

    pub fn host_stack(
        &mut self,
        format: Format,
        [count, rows, columns]: [usize; 3],
    ) -> Vec<HostMatrix> {
        random_matrix(&mut self.rng, format, count * rows, columns).split(count)
    }

    pub fn stack(&mut self, format: Format, shape: [usize; 3]) -> B::Matrix {
        let stack = self.host_stack(format, shape);
        self.backend.load_matrix(&stack).unwrap()
    }

    pub fn gate(&mut self, rows: usize, columns: usize) -> B::Matrix {
        self.backend.load_gate(random_matrix(&mut self.rng, Format::Bf16, rows, columns)).unwrap()
    }

    pub fn host_glu(
        &mut self,
        format: Format,
        count: usize,
        hidden: usize,
        width: usize,
    ) -> Glu<Vec<HostMatrix>> {
        let [gate, up, down] =
            [[count, width, hidden], [count, width, hidden], [count, hidden, width]]
                .map(|shape| self.host_stack(format, shape));
        Glu { gate, up, down }
    }

    pub fn read(&mut self, buffer: &B::Buffer, rows: usize) -> Vec<f32> {
        self.backend.read(buffer, 0..rows).unwrap().to_vec()
    }

    pub fn project(
        mut self,
        formats: [Format; 2],
        rows: usize,
        [outputs, inputs]: [usize; 2],
    ) -> Vec<f32> {
        let matrices =
            [self.stack(formats[0], [1, outputs, inputs]), self.stack(formats[1], [1, 7, inputs])];
        let (x, mut outs) = (self.input(rows, inputs), [self.empty(), self.empty()]);
        self.backend.project(&x, matrices.each_ref(), outs.each_mut());
        outs.iter().flat_map(|out| self.read(out, rows)).collect()
    }

    pub fn norms(mut self, rows: usize, width: usize) -> Vec<f32> {
        let (a, b, norms) =
            (self.input(rows, width), self.input(rows, 32), [self.norm(width), self.norm(32)]);
        let (mut joined, mut picked) = (self.empty(), self.backend.buffer(2, width + 32));
        self.backend.norm(&[(&a, &norms[0]), (&b, &norms[1])], &mut joined);
        self.backend.copy_rows(&joined, &self.index([rows - 1, 0, 0, 1]), &mut picked);
        [self.read(&joined, rows), self.read(&picked, 2)].concat()
    }

    /// Three boundaries in a row: into the first sub-block, between two, and out of the last.
    /// The first buffer gets a bias and a norm, the second a norm, and the third a bias.
    pub fn biases_and_norms(mut self, rows: usize, heads: [usize; 3], width: usize) -> Vec<f32> {
        let steps = [0, 1, 2].map(|part| BiasAndNorm {
            bias: (part != 1).then(|| self.vector(heads[part] * width, 0.0, 1.0)),
            norm: (part != 2).then(|| self.norm(width)),
        });
        let mut buffers = heads.map(|heads| self.input(rows, heads * width));
        let [a, b, c] = &mut buffers;
        self.backend.bias_and_norm([(a, &steps[0]), (b, &steps[1]), (c, &steps[2])]);
        buffers.iter().flat_map(|buffer| self.read(buffer, rows)).collect()
    }

    pub fn boundaries(mut self, rows: usize, hidden: usize, streams: usize) -> Vec<f32> {
        let mut residual = Residual {
            streams: self.input(rows, streams * hidden),
            mixing: self.empty(),
            collapsed: self.empty(),
        };
        let (mut out, mut results) = (self.empty(), Vec::new());
        for step in 0..3 {
            let hyper = (streams > 1 && step < 2).then(|| HyperConnection {
                projection: self.gate(24, streams * hidden),
                base: self.vector(24, 0.0, 1.0),
                scale: self.vector(3, 1.0, 0.3),
                rule: HyperRule {
                    streams,
                    sinkhorn_rounds: 20,
                    sinkhorn_epsilon: 1e-6,
                    clamp: (-2.0, 2.5),
                    floor: 0.01 * step as f32,
                    is_transposed: step == 1,
                },
            });
            let (entry, update) = (
                ResidualEntry {
                    streams_norm: (step == 2).then(|| self.norm(streams * hidden)),
                    hyper,
                    norm: self.norm(hidden),
                },
                (step > 0).then(|| self.input(rows, hidden)),
            );
            self.backend.boundary(&mut residual, update.as_ref(), &entry, &mut out);
            results.extend([self.read(&out, rows), self.read(&residual.streams, rows)].concat());
        }
        results
    }

    /// A product of what a boundary has normed, which it has also quantised.
    pub fn boundary_then_product(
        mut self,
        rows: usize,
        hidden: usize,
        is_copied: bool,
    ) -> Vec<f32> {
        let (streams, entry) = (self.input(rows, hidden), ResidualEntry::plain(self.norm(hidden)));
        let mut residual = Residual { streams, mixing: self.empty(), collapsed: self.empty() };
        let (matrix, mut x, mut out) =
            (self.stack(Format::Q4_1, [1, 8, hidden]), self.empty(), self.empty());
        self.backend.boundary(&mut residual, None, &entry, &mut x);
        if is_copied {
            let values = HostMatrix::from_f32(&self.read(&x, rows), hidden);
            self.backend.upload_rows(&values, 1, &mut x);
        }
        self.backend.project(&x, [&matrix], [&mut out]);
        self.read(&out, rows)
    }

    /// The embeddings of the best tokens of three rows of random logits, which have many ties.
    pub fn draft(mut self, format: Format, vocabulary: usize, width: usize) -> Vec<f32> {
        let matrix = self.host_stack(format, [1, vocabulary, width]).remove(0);
        let embedding = self.backend.load_embedding(matrix).unwrap();
        let (logits, mut tokens, mut out) =
            (self.input(3, vocabulary), self.index([0; 4]), self.backend.buffer(3, width));
        self.backend.choose_best(&logits, &mut tokens, 1);
        let moves = self.index([1, 2, 2, 0, 3, 1]);
        self.backend.embed_chosen(&embedding, &tokens, &moves, &mut out).unwrap();
        self.read(&out, 3)
    }

    /// A batch of the `last` positions of each of two sequences, whose pages are interleaved. Also
    /// returns its number of rows.
    pub fn batch(
        &mut self,
        lengths: [usize; 2],
        last: usize,
        first_position: usize,
    ) -> (Batch<B>, usize) {
        let pages = lengths[0].max(lengths[1]).div_ceil(PAGE_TOKENS);
        let rows = || {
            (0..2).flat_map(|s| {
                (lengths[s].saturating_sub(last).max(first_position)..lengths[s])
                    .map(move |p| (s, p))
            })
        };
        let batch = Batch {
            positions: self.index(rows().map(|(_, position)| position)),
            tables: self.index(rows().map(|(sequence, _)| sequence * pages)),
            pages: self.index((0..2 * pages).map(|i| 2 * (pages - 1 - i % pages) + i / pages)),
            first_position,
            selection: None,
        };
        let is_bulk = Vec::from_iter(rows().map(|(_, position)| self.bulk.contains(&position)));
        self.backend.mark_bulk_rows(&is_bulk);
        (batch, is_bulk.len())
    }

    pub fn rope(&mut self, width: usize, pairing: Pairing) -> Rope<B> {
        let Self { unrotated_tail, .. } = *self;
        let frequencies = self.vector((width - unrotated_tail) / 2, 0.5, 0.3);
        Rope { frequencies, pairing, magnitude: 1.1, unrotated_tail }
    }

    pub fn latent_attention(
        mut self,
        format: Format,
        cache_format: Format,
        [heads, latent, nope_dim, rope_dim, value]: [usize; 5],
        lengths: [usize; 2],
        last: usize,
    ) -> Vec<f32> {
        // As in an MTP head, which has no bulk rows.
        let first_position = usize::from(self.bulk.is_empty());
        let (rope, norm) = (self.rope(rope_dim, Pairing::Adjacent), self.norm(latent));
        let mut cache = self
            .backend
            .cache(2 * lengths[0].div_ceil(PAGE_TOKENS), latent + rope_dim, cache_format)
            .unwrap();
        let (all, stored) = self.batch(lengths, usize::MAX, first_position);
        let (mut latents, mut beside, beside_norm) =
            (self.input(stored, latent + rope_dim), self.input(stored, 96), self.norm(96));
        self.spoil(&mut latents, stored);
        self.backend.store_latent(
            (&mut latents, &norm),
            Some((&mut beside, &beside_norm)),
            &rope,
            &all,
            &mut cache,
        );

        let stacks = [[heads, latent, nope_dim], [heads, value, latent]]
            .map(|shape| self.host_stack(format, shape));
        let up_projection = self.backend.load_up_projection(&stacks[0], &stacks[1]).unwrap();
        let [absorb, expand] = stacks.map(|stack| self.backend.load_matrix(&stack).unwrap());
        let ((batch, rows), scale) =
            (self.batch(lengths, last, first_position), (latent as f32).sqrt().recip());
        let (mut queries, mut out) =
            (self.input(rows, heads * (nope_dim + rope_dim)), self.empty());
        self.backend.attend_latent(
            &mut queries,
            &LatentHeads { absorb, expand, up_projection, scale },
            &rope,
            &batch,
            &cache,
            &mut out,
        );
        [self.read(&out, rows), self.read(&beside, 1)].concat()
    }

    pub fn grouped_attention(
        mut self,
        cache_format: Format,
        [query_heads, kv_heads, width]: [usize; 3],
        lengths: [usize; 2],
        last: usize,
    ) -> Vec<f32> {
        let rope = self.rope(width, Pairing::Halves);
        let mut cache = self
            .backend
            .cache(2 * lengths[0].div_ceil(PAGE_TOKENS), 2 * kv_heads * width, cache_format)
            .unwrap();
        let (all, stored) = self.batch(lengths, usize::MAX, 0);
        let [mut keys, mut values] = [(); 2].map(|()| self.input(stored, kv_heads * width));
        self.spoil(&mut values, stored);
        self.backend.store_grouped(&mut keys, &values, &rope, &all, &mut cache);

        let (batch, rows) = self.batch(lengths, last, 0);
        let scale = (width as f32).sqrt().recip();
        let heads = GroupedHeads {
            query_heads,
            kv_heads,
            width,
            scale,
            window: self.window,
            query_gain: None,
        };
        let (mut queries, mut out) = (self.input(rows, query_heads * width), self.empty());
        self.backend.attend_grouped(&mut queries, heads, &rope, &batch, &cache, &mut out);
        self.read(&out, rows)
    }

    /// A MoE block, or a dense one if `experts` is 0. Returns each row with its parts summed.
    pub fn feed_forward(
        mut self,
        format: Format,
        rows: usize,
        [hidden, width, experts, chosen]: [usize; 4],
    ) -> Vec<f32> {
        let (x, mut out) = (self.input(rows, hidden), self.empty());
        let shared = self
            .host_glu(format, 1, hidden, width)
            .try_map(|stack| self.backend.load_matrix(&stack))
            .unwrap();
        if experts == 0 {
            self.backend.glu(&x, &shared, &mut out);
        } else {
            let stacks = self.host_glu(format, experts, hidden, width);
            let moe = Moe {
                router: self.gate(experts, hidden),
                bias: self.vector(experts, 0.0, 0.1),
                routing: Routing {
                    chosen,
                    is_softmax: experts.is_multiple_of(7),
                    groups: experts.is_multiple_of(2).then_some(Groups {
                        count: 2,
                        kept: 1,
                        counts_two: chosen > 1,
                    }),
                    normalize: chosen > 1,
                    scale: 2.0,
                },
                experts: self.backend.load_experts(stacks, self.experts_place).unwrap(),
                shared: self.has_shared_expert.then_some(shared),
            };
            self.backend
                .mark_bulk_rows(&Vec::from_iter((0..rows).map(|row| self.bulk.contains(&row))));
            self.backend.moe(&x, &moe, &mut out);
        }
        let values = self.read(&out, rows);
        let sum = |row: &[f32]| {
            Vec::from_iter((0..hidden).map(|i| row[i..].iter().step_by(hidden).sum::<f32>()))
        };
        values.chunks(values.len() / rows).flat_map(sum).collect()
    }
}
