//! A stage: a range of layers on one device, with their share of the KV cache.

use std::ops::Range;

use anyhow::Result;

use super::{
    batches::Batches,
    config::ModelConfig,
    host_batch::KvPart,
    kv_cache::{KvCacheSize, KvTransfer, LayerCache},
    layers::layer::Layer,
    pass::Pass,
    trunk::Layers,
    workspace::{Workspace, empty_residual},
};
use crate::backend::{Backend, Norm, Residual, ResidualEntry};

pub struct Stage<B: Backend> {
    pub workspace: Workspace<B>,
    first_layer: usize,
    layers: Vec<(Layer<B>, LayerCache<B>)>,
    batches: Batches<B>,
    residual: Residual<B>,
    streams: usize,
    /// A dummy entry for stopping a pass. Only the boundary op adds a layer's output to the residual,
    /// so `advance` runs that op with this entry, and discards its normed output.
    stop: ResidualEntry<B>,
    /// Set during a dry run, if the back end would compute it in full.
    is_skipped: bool,
}

impl<B: Backend> Stage<B> {
    pub fn new(
        backend: B,
        weights: Layers<B>,
        config: &ModelConfig,
        size: KvCacheSize,
    ) -> Result<Self> {
        let (mut workspace, mut batches) = (Workspace::new(backend, config.hidden), Batches::new());
        let with_cache = |layer: Layer<B>| {
            layer.new_cache(&mut workspace, &mut batches, size).map(|cache| (layer, cache))
        };
        let layers = weights.layers.into_iter().map(with_cache).collect::<Result<_>>()?;
        let weight = workspace.backend.load_vector(vec![1.0; config.hidden]);
        Ok(Self {
            first_layer: weights.first,
            layers,
            batches,
            residual: empty_residual(&workspace.backend),
            streams: config.residual_streams(),
            stop: ResidualEntry::plain(Norm { weight, epsilon: config.norm_epsilon }),
            workspace,
            is_skipped: false,
        })
    }

    /// Runs the rest of the stage. `out` gets the hidden states of the `wanted` rows, or else of all.
    pub fn finish(
        &mut self,
        mut pass: Pass,
        wanted: Option<&[usize]>,
        exit: &ResidualEntry<B>,
        out: &mut B::Buffer,
    ) -> Result<()> {
        let last = self.layers.len() - 1;
        self.run_into(&mut pass, last)?;
        if let Some(wanted) = wanted {
            // Rows that need no logits only have to fill the last layer's KV cache. So store all rows,
            // and run the layer for the wanted ones alone.
            let (layer, cache) = &mut self.layers[last];
            layer.store(&mut self.workspace, &self.batches, cache);
            if wanted.is_empty() {
                self.unmark_rows();
                return Ok(());
            }
            self.keep_rows(&pass, wanted);
            self.workspace.enter(&mut self.residual, &self.layers[last].0.entry);
        }
        self.run_layer(last);
        self.workspace.exit(&mut self.residual, exit, out);
        self.unmark_rows();
        Ok(())
    }

    /// The LM head and the MTP heads share the back end, and have no bulk rows.
    fn unmark_rows(&mut self) {
        self.workspace.backend.mark_bulk_rows(&[]);
    }

    /// Uploads the pass, and runs it up to the attention input of `self.layers[last]`.
    fn run_into(&mut self, pass: &mut Pass, last: usize) -> Result<()> {
        let (backend, streams) = (&mut self.workspace.backend, &mut self.residual.streams);
        self.batches.upload(backend, &pass.rows, 0);
        backend.mark_bulk_rows(pass.rows.bulk_rows());
        match pass.residual.take() {
            Some(residual) => backend.move_from_host(residual, streams)?,
            // An embedding is one stream wide, and starts all the streams.
            None => backend.upload_rows(&pass.embeddings, self.streams, streams),
        }
        let first = pass.next_layer - self.first_layer;
        self.workspace.enter(&mut self.residual, &self.layers[first].0.entry);
        for index in first..last {
            self.run_layer(index);
            self.workspace.cross(&mut self.residual, &self.layers[index + 1].0.entry);
        }
        Ok(())
    }

    fn run_layer(&mut self, index: usize) {
        let (layer, cache) = &mut self.layers[index];
        layer.forward(&mut self.workspace, &mut self.residual, &mut self.batches, cache);
    }

    /// Drops all but the `wanted` rows from the residual and the batches.
    fn keep_rows(&mut self, pass: &Pass, wanted: &[usize]) {
        let Workspace { backend, buffers, mover, hidden } = &mut self.workspace;
        let (streams, width) = (&mut self.residual.streams, self.streams * *hidden);
        backend.reshape(&mut buffers.picked, wanted.len(), width);
        mover.copy(backend, streams, wanted.iter().copied().zip(0..), &mut buffers.picked);
        backend.reshape(streams, wanted.len(), width);
        mover.copy(backend, &buffers.picked, (0..wanted.len()).zip(0..), streams);
        let kept = pass.rows.picked(wanted);
        self.batches.upload(backend, &kept, 0);
        backend.mark_bulk_rows(kept.bulk_rows());
    }
}

/// What the decoder needs of a stage, on whatever kind of device.
pub trait AnyStage: Send {
    /// The numbers of its layers.
    fn layers(&self) -> Range<usize>;
    /// Runs the pass's next layers, and stops before layer `end`.
    fn advance(&mut self, pass: &mut Pass, end: usize) -> Result<()>;
    /// Applies `transfer` to each of its layers' shares of `part`.
    fn transfer_kv(&mut self, part: KvPart, transfer: &mut KvTransfer) -> Result<()>;
    fn uses_bulk_rows(&self) -> bool;
    /// See `Memory::set_dry_run`.
    fn set_dry_run(&mut self, is_dry_run: bool);
    fn synchronize(&mut self) -> Result<()>;
}

impl<B: Backend> AnyStage for Stage<B> {
    fn layers(&self) -> Range<usize> {
        self.first_layer..self.first_layer + self.layers.len()
    }

    fn advance(&mut self, pass: &mut Pass, end: usize) -> Result<()> {
        if !self.is_skipped {
            let last = end - 1 - self.first_layer;
            self.run_into(pass, last)?;
            self.run_layer(last);
            self.workspace.cross(&mut self.residual, &self.stop);
            self.unmark_rows();
            pass.residual = Some(self.workspace.backend.move_to_host(&mut self.residual.streams));
        }
        pass.next_layer = end;
        Ok(())
    }

    fn transfer_kv(&mut self, part: KvPart, transfer: &mut KvTransfer) -> Result<()> {
        let backend = &mut self.workspace.backend;
        self.layers.iter_mut().try_for_each(|(_, cache)| cache.transfer(backend, part, transfer))
    }

    fn uses_bulk_rows(&self) -> bool {
        self.workspace.backend.uses_bulk_rows()
    }

    fn set_dry_run(&mut self, is_dry_run: bool) {
        self.is_skipped = is_dry_run && !B::HAS_DRY_RUN;
        self.workspace.backend.set_dry_run(is_dry_run);
    }

    fn synchronize(&mut self) -> Result<()> {
        self.workspace.backend.synchronize()
    }
}
