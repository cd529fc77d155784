//! llama.cpp's sampler chain: from one row of logits to one token.
//!
//! The logits become a list of [`Candidates`]. A [`Guide`] removes the tokens that a grammar or a
//! reasoning budget forbids, the logit bias is added, the stages (penalties, top-k, temperature and
//! so on) run in the requested order, and the selector draws a token from what is left.
//!
//! A [`Sampler`] belongs to one sequence. Its state advances only when it emits a token, and its
//! random numbers are a function of the seed and of how many tokens it has emitted. So batching,
//! preemption and speculation cannot change what it picks.

mod background;
mod breakers;
mod candidates;
mod dry;
mod guide;
mod infill;
mod lanes;
mod logprobs;
mod penalties;
mod ranking;
mod selector;
mod settings;
mod shortcut;
mod softmax;
mod stages;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use self::{
    background::BackgroundGuide, penalties::Penalties, selector::Selector, shortcut::Shortcut,
};
pub use self::{
    breakers::Breakers,
    candidates::Candidates,
    guide::{ByteGrammar, Grammar, Guide, ReasoningSpan, Symbol, ThinkTag},
    logprobs::{Logprobs, Report},
    settings::{SamplerSettings, Spelling, Stage},
};
use crate::token::{Shortlist, TailRequest, TokenId};

#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    pub token: TokenId,
    pub logprobs: Option<Logprobs>,
}

pub struct Sampler {
    settings: Arc<SamplerSettings>,
    seed: u64,
    /// The prompt, then what has been emitted.
    history: Vec<TokenId>,
    emitted: usize,
    penalties: Penalties,
    selector: Selector,
    guide: BackgroundGuide,
}

/// Each use of randomness has its own stream, so that turning XTC on does not shift the draws.
#[derive(Clone, Copy)]
enum RandomStream {
    Draw,
    Xtc,
}

impl Sampler {
    pub fn new(settings: Arc<SamplerSettings>, seed: u64, prompt: &[TokenId]) -> Self {
        let selector = Selector::new(&settings);
        Self {
            settings,
            seed,
            history: prompt.to_vec(),
            emitted: 0,
            penalties: Penalties::default(),
            selector,
            guide: BackgroundGuide::default(),
        }
    }

    pub fn guided(self, guide: Option<Guide>) -> Self {
        Self { guide: BackgroundGuide::new(guide), ..self }
    }

    /// Whether the grammar has failed, so that the sequence cannot go on. This waits for the next mask.
    pub fn is_stuck(&mut self) -> bool {
        self.guide.catch_up();
        self.is_known_to_be_stuck()
    }

    /// Like `is_stuck`, but never waits.
    pub fn is_known_to_be_stuck(&self) -> bool {
        self.guide.get().is_some_and(Guide::is_stuck)
    }

    /// Starts on the next token's mask in the background.
    pub fn prepare_mask(&mut self) {
        self.guide.start();
    }

    /// About how long a mask takes. It is zero without a grammar.
    pub fn mask_cost(&self) -> Duration {
        self.guide.cost()
    }

    /// Whether sampling now would have to wait for the background.
    pub fn is_mask_pending(&self) -> bool {
        self.guide.is_working()
    }

    /// The settings and the seed.
    pub fn settings(&self) -> (Arc<SamplerSettings>, u64) {
        (Arc::clone(&self.settings), self.seed)
    }

    /// The prompt, and what has been emitted.
    #[cfg(feature = "scripted")]
    pub fn history(&self) -> (&[TokenId], &[TokenId]) {
        self.history.split_at(self.history.len() - self.emitted)
    }

    pub fn report(&self) -> Option<Report> {
        self.settings.report
    }

    /// Emits a token. `candidates` is scratch space, which the caller keeps to save an allocation.
    pub fn sample(&mut self, logits: &[f32], candidates: &mut Candidates) -> Sampled {
        self.guide.catch_up();
        self.narrow(logits, candidates);
        let token = self.draw(candidates);
        let logprobs = self.settings.report.map(|report| {
            if !report.after_chain {
                candidates.reset(logits);
            }
            Logprobs::of(token, candidates, report.alternatives)
        });
        Sampled { token, logprobs }
    }

    /// What `sample_shortlist` will need besides the shortlist, once `drafts` have been emitted.
    pub fn tail_request(&self, drafts: &[TokenId]) -> Option<TailRequest> {
        let s = &*self.settings;
        let Shortcut { before, scale, .. } = Shortcut::of(s).filter(Shortcut::needs_tail)?;
        let has_penalty = s.repeat_penalty != 1.0
            && s.active_stages().take(before).any(|stage| stage == Stage::Penalties);
        let penalized = has_penalty.then(|| self.penalties.repeated(s, &self.history, drafts));
        let factors = penalties::repeat_factors(s);
        Some(TailRequest { penalized: penalized.unwrap_or_default(), factors, scale })
    }

    /// Emits the token that `sample` would, using only the shortlist of the row's best logits. That
    /// works if the chain's first cut surely rules out every token outside the shortlist. Otherwise
    /// this returns `None` and emits nothing, and the caller must `sample` the full row.
    pub fn sample_shortlist(
        &mut self,
        shortlist: &Shortlist,
        candidates: &mut Candidates,
    ) -> Option<Sampled> {
        let s = Arc::clone(&self.settings);
        let shortcut = Shortcut::of(&s)?;
        let tail = if shortcut.needs_tail() { Some(shortlist.tail?) } else { None };
        self.guide.catch_up();
        candidates.reset_to(shortlist);
        self.apply_mask(candidates).then_some(())?;
        self.apply_bias(candidates);
        s.active_stages().take(shortcut.before).for_each(|stage| self.apply(stage, candidates));
        let (sure, is_masked) = (candidates.above_floor(), self.guide.get().is_some());
        match tail {
            Some(tail) => {
                shortcut.cut_with_tail(candidates, &s, (tail, shortlist.floor), is_masked)?
            }
            None => self.apply(shortcut.cut, candidates),
        }
        if candidates.len() >= sure {
            return None;
        }
        s.active_stages().skip(shortcut.before + 1).for_each(|stage| self.apply(stage, candidates));
        Some(Sampled { token: self.draw(candidates), logprobs: None })
    }

    /// Runs the whole chain except the final draw.
    fn narrow(&self, logits: &[f32], candidates: &mut Candidates) {
        candidates.reset(logits);
        self.apply_mask(candidates);
        self.apply_bias(candidates);
        self.settings.active_stages().for_each(|stage| self.apply(stage, candidates));
        if self.settings.mirostat != 0 {
            stages::temperature(candidates, self.settings.temperature);
        }
    }

    /// Removes the candidates that the guide forbids. If it forbids all, this removes none and
    /// returns false.
    fn apply_mask(&self, candidates: &mut Candidates) -> bool {
        let Some(guide) = self.guide.get() else { return true };
        let has_any = candidates.iter().any(|candidate| guide.allows(candidate.token));
        candidates.retain(|candidate| !has_any || guide.allows(candidate.token));
        has_any
    }

    fn apply_bias(&self, candidates: &mut Candidates) {
        let s = &*self.settings;
        for &(token, bias) in &s.logit_bias {
            candidates.adjust(token, |logit| logit + bias);
        }
        if self.emitted < s.min_tokens {
            s.end_tokens.iter().for_each(|&token| candidates.adjust(token, |_| f32::NEG_INFINITY));
        }
    }

    fn apply(&self, stage: Stage, candidates: &mut Candidates) {
        let s = &*self.settings;
        match stage {
            Stage::Penalties => self.penalties.apply(candidates, s, &self.history, self.emitted),
            Stage::Dry => dry::penalize(candidates, s, &self.history),
            Stage::TopNSigma => stages::top_n_sigma(candidates, s),
            Stage::TopK => candidates.keep_best(s.top_k),
            Stage::Typical => stages::typical(candidates, s.typical_p, s.min_keep),
            Stage::TopP => stages::top_p(candidates, s.top_p, s.min_keep),
            Stage::MinP => stages::min_p(candidates, s.min_p, s.min_keep),
            Stage::Xtc => stages::xtc(candidates, s, self.chance(RandomStream::Xtc)),
            Stage::Temperature => stages::dynamic_temperature(candidates, s),
            // It may force an end token, which a grammar or `min_tokens` may forbid.
            Stage::Infill if self.guide.get().is_some() || self.emitted < s.min_tokens => {}
            Stage::Infill => infill::narrow(candidates, s),
            // Adaptive-p replaces the final draw, wherever it is listed.
            Stage::AdaptiveP => {}
        }
    }

    fn draw(&mut self, candidates: &mut Candidates) -> TokenId {
        let chance = self.chance(RandomStream::Draw);
        let token = self.selector.draw(&self.settings, candidates, chance);
        self.penalties.push(&self.settings, &self.history, token);
        self.history.push(token);
        self.emitted += 1;
        self.guide.push(token);
        token
    }

    /// Uniform in `[0, 1)`. This is SplitMix64, indexed by the count of emitted tokens, so it has
    /// no state.
    fn chance(&self, purpose: RandomStream) -> f64 {
        fn mix(x: u64) -> u64 {
            let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ x >> 31
        }
        let position = 1 + 2 * self.emitted as u64 + purpose as u64;
        let bits = mix(mix(self.seed).wrapping_add(position.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }
}
