//! The sampler's settings as users give them. One type serves a model's own defaults, the flags and
//! the request, which are laid over each other in that order. It lies below `app` and `api`, so that
//! the list of fields is written once.
//!
//! A field's name is its key in a request and in a config file, and its comment is its help.

use std::{
    convert::Infallible,
    fmt::{self, Display, Formatter},
    str::FromStr,
};

use serde::Deserialize;
use serde_json::{Number, Value, json};
use utoipa::ToSchema;

use crate::sampling::{SamplerSettings, Stage};

const MAX_BREAKERS: usize = 64;
const MAX_STAGES: usize = 64;
/// Names that clients list in `samplers` and that are skipped here: llama.cpp's former tail-free
/// sampler.
const IGNORED_NAMES: [&str; 4] = ["tfs_z", "tfs-z", "tfs", ""];
const IGNORED_LETTERS: &str = "f";

#[derive(Clone, Default, Deserialize, ToSchema, clap::Args)]
pub struct SamplerFields {
    /// The steps of the chain, in order: names separated by `;`, or their letters [default: edskypmxt]
    #[arg(long, visible_alias = "sampler-seq", alias = "sampling-seq")]
    samplers: Option<SamplerOrder>,
    /// -1 for a random one [default: -1]
    #[arg(short, long)]
    #[schema(value_type = Option<i64>)]
    seed: Option<Number>,
    /// 0 picks the likeliest token [default: 0.8]
    #[arg(long = "temp", alias = "temperature", env = "LLAMA_ARG_TEMPERATURE")]
    temperature: Option<f32>,
    /// How far entropy may move the temperature, up or down [default: 0]
    #[arg(long)]
    dynatemp_range: Option<f32>,
    /// [default: 1]
    #[arg(long = "dynatemp-exp")]
    dynatemp_exponent: Option<f32>,
    /// Mask logits more than this many standard deviations below the best; 0 or less is off [default: -1]
    #[arg(long, alias = "top-nsigma")]
    top_n_sigma: Option<f32>,
    /// 0 or less is off [default: 40]
    #[arg(long, env = "LLAMA_ARG_TOP_K", value_parser = whole::<i64>)]
    top_k: Option<i64>,
    /// 1 is off [default: 1]
    #[arg(long = "typical", alias = "typical-p")]
    typical_p: Option<f32>,
    /// 1 is off [default: 0.95]
    #[arg(long, env = "LLAMA_ARG_TOP_P")]
    top_p: Option<f32>,
    /// 0 is off [default: 0.05]
    #[arg(long, env = "LLAMA_ARG_MIN_P")]
    min_p: Option<f32>,
    /// Candidates that typical, top-p, min-p and XTC must leave.
    #[arg(skip)]
    min_keep: Option<usize>,
    /// 0 is off [default: 0]
    #[arg(long)]
    xtc_probability: Option<f32>,
    /// [default: 0.1]
    #[arg(long)]
    xtc_threshold: Option<f32>,
    /// 1 is off [default: 1]
    #[arg(long, env = "LLAMA_ARG_REPEAT_PENALTY")]
    repeat_penalty: Option<f32>,
    /// vLLM's form: `repeat_penalty` over the whole context.
    #[arg(skip)]
    repetition_penalty: Option<f32>,
    /// [default: 0]
    #[arg(long, env = "LLAMA_ARG_FREQUENCY_PENALTY")]
    frequency_penalty: Option<f32>,
    /// [default: 0]
    #[arg(long, env = "LLAMA_ARG_PRESENCE_PENALTY")]
    presence_penalty: Option<f32>,
    /// Tokens that the penalties look back over, the prompt included; -1 for all [default: 64]
    #[arg(long, value_parser = whole::<i64>)]
    repeat_last_n: Option<i64>,
    /// 0 is off [default: 0]
    #[arg(long)]
    dry_multiplier: Option<f32>,
    /// [default: 1.75]
    #[arg(long)]
    dry_base: Option<f32>,
    /// [default: 2]
    #[arg(long, value_parser = whole::<usize>)]
    dry_allowed_length: Option<usize>,
    /// Tokens that DRY looks back over; -1 for all [default: 64]
    #[arg(long, value_parser = whole::<i64>)]
    dry_penalty_last_n: Option<i64>,
    /// Text that no repeat reaches across, or none [default: newline : " *]
    #[arg(long = "dry-sequence-breaker", value_parser = unescape)]
    dry_sequence_breakers: Option<Vec<String>>,
    /// 1 or 2 replaces the chain with that version of mirostat [default: 0]
    #[arg(long, value_parser = whole::<i64>)]
    mirostat: Option<i64>,
    /// [default: 5]
    #[arg(long = "mirostat-ent")]
    mirostat_tau: Option<f32>,
    /// [default: 0.1]
    #[arg(long = "mirostat-lr")]
    mirostat_eta: Option<f32>,
    /// The probability that adaptive_p aims at; below 0 is off [default: -1]
    #[arg(long)]
    adaptive_target: Option<f32>,
    /// [default: 0.9]
    #[arg(long)]
    adaptive_decay: Option<f32>,
}

/// Model cards write counts such as `--top-k 0.0`, which llama-server accepts.
fn whole<T: FromStr>(text: &str) -> Result<T, &'static str> {
    let (number, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_whole = fraction.bytes().all(|digit| digit == b'0');
    number.parse().ok().filter(|_| is_whole).ok_or("expected a whole number")
}

/// As in llama-server, `\n` and the like in a flag's text stand for their characters.
pub fn unescape(text: &str) -> Result<String, Infallible> {
    let escapes = [(r"\n", "\n"), (r"\r", "\r"), (r"\t", "\t"), (r"\'", "'"), (r#"\""#, "\"")];
    let part = |part: &str| escapes.iter().fold(part.to_owned(), |part, (a, b)| part.replace(a, b));
    Ok(Vec::from_iter(text.split(r"\\").map(part)).join(r"\"))
}

impl SamplerFields {
    /// Stricter than `overlay`. A request's value is moved into its range, as clients of llama-server
    /// expect. A flag's is refused, because the mistake would silently shape every reply.
    pub fn check_as_flags(&self) -> Result<(), InvalidField> {
        const FRACTION: (f32, f32, &str) = (0.0, 1.0, "between 0 and 1");
        const ANY: (f32, f32, &str) = (f32::MIN, f32::MAX, "a finite number");
        for (flag, value, (least, most, range)) in [
            ("--temp", self.temperature, (0.0, f32::MAX, "at least 0")),
            ("--top-p", self.top_p, FRACTION),
            ("--min-p", self.min_p, FRACTION),
            ("--typical", self.typical_p, FRACTION),
            ("--xtc-probability", self.xtc_probability, FRACTION),
            ("--xtc-threshold", self.xtc_threshold, FRACTION),
            ("--dry-base", self.dry_base, (1.0, f32::MAX, "at least 1")),
            ("--mirostat", self.mirostat.map(|version| version as f32), (0.0, 2.0, "0, 1 or 2")),
            ("--adaptive-target", self.adaptive_target, (f32::MIN, 1.0, "at most 1")),
            ("--dynatemp-range", self.dynatemp_range, ANY),
            ("--dynatemp-exp", self.dynatemp_exponent, ANY),
            ("--top-n-sigma", self.top_n_sigma, ANY),
            ("--repeat-penalty", self.repeat_penalty, ANY),
            ("--frequency-penalty", self.frequency_penalty, ANY),
            ("--presence-penalty", self.presence_penalty, ANY),
            ("--dry-multiplier", self.dry_multiplier, ANY),
            ("--mirostat-ent", self.mirostat_tau, ANY),
            ("--mirostat-lr", self.mirostat_eta, ANY),
        ] {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(InvalidField::new(flag, format!("must be {range}, not {value}")));
            }
        }
        LayeredSettings::default().overlay(self.clone()).map(drop)
    }
}

/// One string of the samplers' names or letters, or an array of their names.
#[derive(Clone, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
enum SamplerOrder {
    One(String),
    Many(Vec<String>),
}

impl From<String> for SamplerOrder {
    fn from(one: String) -> Self {
        Self::One(one)
    }
}

/// The sampler's settings, after each source of `SamplerFields` so far has been laid over them.
#[derive(Clone)]
pub struct LayeredSettings {
    pub settings: SamplerSettings,
    /// `None` for a random one.
    pub seed: Option<u64>,
    pub dry_breakers: Vec<String>,
    /// Whether the user set `repeat_last_n`. It then also applies to the frequency and presence
    /// penalties.
    pub is_window_chosen: bool,
}

impl Default for LayeredSettings {
    fn default() -> Self {
        let dry_breakers = ["\n", ":", "\"", "*"].map(String::from).into();
        Self {
            settings: SamplerSettings::default(),
            seed: None,
            dry_breakers,
            is_window_chosen: false,
        }
    }
}

#[derive(Debug)]
pub struct InvalidField {
    pub field: &'static str,
    pub problem: String,
}

impl InvalidField {
    fn new(field: &'static str, problem: impl Display) -> Self {
        Self { field, problem: problem.to_string() }
    }
}

impl Display for InvalidField {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.problem)
    }
}

fn require(holds: bool, field: &'static str, problem: impl Display) -> Result<(), InvalidField> {
    if holds { Ok(()) } else { Err(InvalidField::new(field, problem)) }
}

fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}

fn window(field: &'static str, tokens: Option<i64>) -> Result<Option<usize>, InvalidField> {
    require(
        tokens.is_none_or(|n| n >= -1),
        field,
        "must be at least 0, or -1 for the whole context",
    )?;
    Ok(tokens.map(|n| n.try_into().unwrap_or(usize::MAX)))
}

impl LayeredSettings {
    /// Checks the given fields, and lets them replace the settings so far.
    pub fn overlay(mut self, f: SamplerFields) -> Result<Self, InvalidField> {
        for (field, penalty) in
            [("repeat_penalty", f.repeat_penalty), ("repetition_penalty", f.repetition_penalty)]
        {
            require(penalty.is_none_or(|penalty| penalty > 0.0), field, "must be above 0")?;
        }
        let decay_is_valid = f.adaptive_decay.is_none_or(|decay| (0.0..=0.99).contains(&decay));
        require(decay_is_valid, "adaptive_decay", "must be between 0 and 0.99")?;
        let breakers = f.dry_sequence_breakers.as_ref().map_or(0, Vec::len);
        require(
            breakers <= MAX_BREAKERS,
            "dry_sequence_breakers",
            format!("at most {MAX_BREAKERS} are allowed"),
        )?;

        let s = &mut self.settings;
        let fraction = |value: Option<f32>| value.map(|value| value.clamp(0.0, 1.0));
        set(&mut s.stages, f.samplers.map(stages).transpose()?);
        set(&mut s.temperature, f.temperature.map(|temperature| temperature.max(0.0)));
        set(&mut s.dynatemp_range, f.dynatemp_range);
        set(&mut s.dynatemp_exponent, f.dynatemp_exponent);
        set(&mut s.top_n_sigma, f.top_n_sigma);
        set(&mut s.top_k, f.top_k.map(|k| k.try_into().unwrap_or(0)));
        set(&mut s.typical_p, f.typical_p);
        set(&mut s.top_p, fraction(f.top_p));
        set(&mut s.min_p, fraction(f.min_p));
        set(&mut s.min_keep, f.min_keep);
        set(&mut s.xtc_probability, fraction(f.xtc_probability));
        set(&mut s.xtc_threshold, fraction(f.xtc_threshold));
        set(&mut s.repeat_penalty, f.repeat_penalty.or(f.repetition_penalty));
        let in_vllms_sense = f.repetition_penalty.is_some_and(|penalty| penalty != 1.0)
            && f.repeat_penalty.is_none();
        set(
            &mut s.repeat_last_n,
            window("repeat_last_n", f.repeat_last_n.or(in_vllms_sense.then_some(-1)))?,
        );
        self.is_window_chosen |= f.repeat_last_n.is_some();
        set(&mut s.frequency_penalty, f.frequency_penalty);
        set(&mut s.presence_penalty, f.presence_penalty);
        set(&mut s.dry_multiplier, f.dry_multiplier);
        set(&mut s.dry_base, f.dry_base.filter(|&base| base >= 1.0));
        set(&mut s.dry_allowed_length, f.dry_allowed_length);
        set(&mut s.dry_penalty_last_n, window("dry_penalty_last_n", f.dry_penalty_last_n)?);
        set(&mut s.mirostat, f.mirostat.map(|version| version.clamp(0, 2) as u8));
        set(&mut s.mirostat_tau, f.mirostat_tau);
        set(&mut s.mirostat_eta, f.mirostat_eta);
        set(&mut s.adaptive_target, f.adaptive_target.map(|target| target.min(1.0)));
        set(&mut s.adaptive_decay, f.adaptive_decay);
        set(
            &mut self.dry_breakers,
            f.dry_sequence_breakers.map(|list| if list == ["none"] { Vec::new() } else { list }),
        );
        set(&mut self.seed, f.seed.as_ref().map(seed).transpose()?);
        Ok(self)
    }

    /// Like `overlay`, for the server's flags. It sets `is_window_chosen` only if the flags give a
    /// `repeat_last_n` of 0 or more. A value from the model's file, or -1 (the whole context), is
    /// meant for the repeat penalty alone, as with vLLM's `repetition_penalty`.
    pub fn overlay_flags(self, flags: SamplerFields) -> Result<Self, InvalidField> {
        let is_window_chosen = flags.repeat_last_n.is_some_and(|tokens| tokens >= 0);
        Ok(Self { is_window_chosen, ..self.overlay(flags)? })
    }

    /// The seed for a request. Temperature 0 promises one answer, but XTC and a dynamic temperature
    /// still draw random numbers.
    pub fn seed_to_use(&self) -> u64 {
        let for_greedy = (self.settings.temperature == 0.0).then_some(0);
        self.seed.or(for_greedy).unwrap_or_else(|| fastrand::u64(..))
    }

    /// The settings as JSON, under the names that a request uses.
    pub fn describe(&self, max_tokens: usize) -> Value {
        let s = &self.settings;
        let limit = |count: usize| i64::try_from(count).unwrap_or(-1);
        json!({
            "n_predict": limit(max_tokens),
            "seed": self.seed.unwrap_or(u32::MAX.into()),
            "samplers": Vec::from_iter(s.stages.iter().map(|stage| stage.name())),
            "temperature": s.temperature, "dynatemp_range": s.dynatemp_range,
            "dynatemp_exponent": s.dynatemp_exponent, "top_n_sigma": s.top_n_sigma,
            "top_k": s.top_k, "typical_p": s.typical_p, "top_p": s.top_p, "min_p": s.min_p,
            "min_keep": s.min_keep, "xtc_probability": s.xtc_probability, "xtc_threshold": s.xtc_threshold,
            "repeat_penalty": s.repeat_penalty, "repeat_last_n": limit(s.repeat_last_n),
            "frequency_penalty": s.frequency_penalty, "presence_penalty": s.presence_penalty,
            "dry_multiplier": s.dry_multiplier, "dry_base": s.dry_base,
            "dry_allowed_length": s.dry_allowed_length, "dry_penalty_last_n": limit(s.dry_penalty_last_n),
            "dry_sequence_breakers": self.dry_breakers,
            "mirostat": s.mirostat, "mirostat_tau": s.mirostat_tau, "mirostat_eta": s.mirostat_eta,
            "adaptive_target": s.adaptive_target, "adaptive_decay": s.adaptive_decay,
        })
    }
}

/// -1 asks for a random seed, and so does 2^32 - 1, which is llama.cpp's unsigned form of it.
fn seed(number: &Number) -> Result<Option<u64>, InvalidField> {
    let seed = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
    let seed =
        seed.ok_or_else(|| InvalidField::new("seed", "must be an integer of at most 64 bits"))?;
    Ok((number.as_i64() != Some(-1) && seed != u64::from(u32::MAX)).then_some(seed))
}

fn stages(given: SamplerOrder) -> Result<Vec<Stage>, InvalidField> {
    let is_letters = |text: &str| {
        let is_letter = |c| Stage::from_letter(c).is_some() || IGNORED_LETTERS.contains(c);
        Stage::from_name(text).is_none()
            && !IGNORED_NAMES.contains(&text)
            && text.chars().all(is_letter)
    };
    let names: Vec<&str> = match &given {
        SamplerOrder::One(letters) if is_letters(letters) => {
            let name = |letter| Stage::from_letter(letter).map_or("", Stage::name);
            letters.chars().take(MAX_STAGES + 1).map(name).collect()
        }
        SamplerOrder::One(names) => names.split([';', ',']).take(MAX_STAGES + 1).collect(),
        SamplerOrder::Many(names) => names.iter().map(String::as_str).collect(),
    };
    require(names.len() <= MAX_STAGES, "samplers", format!("at most {MAX_STAGES} are allowed"))?;
    let stage = |name: &str| {
        Stage::from_name(name).ok_or_else(|| {
            let problem = format!("{name:.40} is no sampler; these are: {}", Stage::all_names());
            InvalidField::new("samplers", problem)
        })
    };
    names
        .into_iter()
        .map(str::trim)
        .filter(|name| !IGNORED_NAMES.contains(name))
        .map(stage)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layered(layers: &[Value]) -> LayeredSettings {
        let overlay = |so_far: LayeredSettings, layer| {
            so_far.overlay(SamplerFields::deserialize(layer).unwrap()).unwrap()
        };
        layers.iter().fold(LayeredSettings::default(), overlay)
    }

    #[test]
    fn later_layers_win_field_by_field() {
        let s = layered(&[
            json!({"temperature": 1, "top_k": 5}),
            json!({"temperature": -2, "top_p": 7}),
        ])
        .settings;
        assert_eq!((s.temperature, s.top_k, s.top_p, s.min_p), (0.0, 5, 1.0, 0.05));
    }

    #[test]
    fn repetition_penalty_covers_the_whole_context_unless_told_otherwise() {
        let penalty = |layer| {
            let s = layered(&[layer]).settings;
            (s.repeat_penalty, s.repeat_last_n)
        };
        assert_eq!(penalty(json!({"repetition_penalty": 1.5})), (1.5, usize::MAX));
        assert_eq!(penalty(json!({"repetition_penalty": 1.5, "repeat_last_n": 8})), (1.5, 8));
        assert_eq!(penalty(json!({"repetition_penalty": 1.5, "repeat_penalty": 2})), (2.0, 64));
    }

    #[test]
    fn stages_come_as_names_or_letters() {
        for order in [json!("yfk"), json!("Typical-P;top-k"), json!(["typ", "tfs", "TOPK"])] {
            assert_eq!(
                layered(&[json!({"samplers": order})]).settings.stages,
                [Stage::Typical, Stage::TopK]
            );
        }
    }

    #[test]
    fn a_misspelt_sampler_is_refused_but_one_that_is_off_is_not() {
        let stages = |given: Value| super::stages(SamplerOrder::deserialize(given).unwrap());
        for given in [json!(["tfs_z", "top_k"]), json!("tfs_z;top_k;"), json!("fk")] {
            assert_eq!(stages(given).unwrap(), [Stage::TopK]);
        }
        for given in [json!(["top_k", "temprature"]), json!("temprature"), json!("kz")] {
            assert_eq!(stages(given).unwrap_err().field, "samplers");
        }
    }

    #[test]
    fn any_seed_but_minus_one_is_kept() {
        let seed = |seed: Value| layered(&[json!({"seed": 1}), json!({"seed": seed})]).seed;
        assert_eq!([json!(-1), json!(u32::MAX)].map(seed), [None, None]);
        assert_eq!(
            [json!(u64::MAX), json!(-2), json!(0)].map(seed),
            [u64::MAX, u64::MAX - 1, 0].map(Some)
        );
    }
}
