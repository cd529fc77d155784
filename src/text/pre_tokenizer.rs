//! The pre-tokenizers of byte-level vocabularies, which cut text into words before BPE merges
//! within each word. GGUF gives only a name (`tokenizer.ggml.pre`); the patterns are those of the
//! publishers' tokenizers.

use anyhow::{Error, Result, bail};
use tokenizers::{
    SplitDelimiterBehavior,
    pre_tokenizers::{
        PreTokenizerWrapper,
        byte_level::ByteLevel,
        digits::Digits,
        split::{Split, SplitPattern},
    },
};

const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// Mistral's, which ends a word where lower case turns to upper case.
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

const DEEPSEEK_V3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    concat!(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
];

/// The letters of `deepseek-llm`. This is a fixed list, and Unicode's class of cased letters has
/// outgrown it.
const CASED_LETTERS: &str = concat!(
    "A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}",
    "\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\u{295}-\u{2af}\u{370}",
    "-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}",
    "\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}",
    "-\u{556}\u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-",
    "\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}",
    "\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}",
    "-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\u{1f80}-\u{1fb4}\u{1fb6}-",
    "\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-",
    "\u{1fdb}\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}",
    "-\u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}",
    "-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\u{2c00}",
    "-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}",
    "\u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}",
    "-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-",
    "\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}",
    "\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}",
);

const CJK_MARKS: &str = concat!(
    "\u{ff02}\u{ff03}\u{ff04}\u{ff05}\u{ff06}\u{ff07}\u{ff08}\u{ff09}\u{ff0a}\u{ff0b}\u{ff0c}",
    "\u{ff0d}\u{ff0f}\u{ff1a}\u{ff1b}\u{ff1c}\u{ff1d}\u{ff1e}\u{ff20}\u{ff3b}\u{ff3c}\u{ff3d}",
    "\u{ff3e}\u{ff3f}\u{ff40}\u{ff5b}\u{ff5c}\u{ff5d}\u{ff5e}\u{ff5f}\u{ff60}\u{ff62}\u{ff63}",
    "\u{ff64}\u{3000}\u{3001}\u{3003}\u{3008}\u{3009}\u{300a}\u{300b}\u{300c}\u{300d}\u{300e}",
    "\u{300f}\u{3010}\u{3011}\u{3014}\u{3015}\u{3016}\u{3017}\u{3018}\u{3019}\u{301a}\u{301b}",
    "\u{301c}\u{301d}\u{301e}\u{301f}\u{3030}\u{303e}\u{303f}\u{2013}\u{2014}\u{2018}\u{2019}",
    "\u{201b}\u{201c}\u{201d}\u{201e}\u{201f}\u{2026}\u{2027}\u{fe4f}\u{fe51}\u{fe54}\u{b7}",
    "\u{ff0e}\u{ff01}\u{ff1f}\u{ff61}\u{3002}",
);

pub struct WordRule {
    /// Applied in order. Each cuts every piece so far into its matches and the gaps between them.
    pub steps: Vec<PreTokenizerWrapper>,
    /// Whether a word that is in the vocabulary becomes that token at once (`ignore_merges`).
    pub takes_whole_words: bool,
}

pub fn word_rule(name: &str) -> Result<WordRule> {
    let split = |patterns: &[&str]| -> Result<Vec<PreTokenizerWrapper>> {
        patterns.iter().map(|pattern| Ok(isolate(pattern)?.into())).collect()
    };
    let digits = || PreTokenizerWrapper::from(Digits::new(true));
    let (mut steps, takes_whole_words) = match name {
        "gpt-2" => (Vec::new(), false),
        "smollm" => (vec![digits()], false),
        "llama-bpe" | "llama3" | "llama-v3" | "smaug-bpe" | "glm4" => (split(&[LLAMA3])?, true),
        // Llama 3's, with each digit on its own.
        "qwen2" | "deepseek-r1-qwen" => (split(&[&LLAMA3.replace("{1,3}", "")])?, false),
        "tekken" => (split(&[TEKKEN])?, true),
        "deepseek-llm" => {
            let patterns = split(&[
                r"[\r\n]",
                &format!(r"\s?[{CASED_LETTERS}]+"),
                "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+",
                r"\s+$",
                "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+",
            ])?;
            ([patterns, vec![digits()]].concat(), false)
        }
        "deepseek-v3" => (split(&DEEPSEEK_V3)?, false),
        "openpangu" => {
            let pattern = [
                &format!(
                    r"'(?i:[sdmt]|ll|ve|re)| (?=\p{{Han}}|[{CJK_MARKS}])|[{CJK_MARKS}]+[\r\n]*"
                ),
                r"[^\r\n\p{L}\p{N}]?+[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*",
                r"\s*[\r\n]|\s+(?!\S)|\s+",
            ];
            (split(&[&pattern.join("|")])?, false)
        }
        other => bail!("pre-tokenizer {other:?} is not supported"),
    };
    steps.push(ByteLevel::new(false, false, matches!(name, "gpt-2" | "smollm")).into());
    Ok(WordRule { steps, takes_whole_words })
}

pub fn isolate(pattern: &str) -> Result<Split> {
    let pattern = SplitPattern::Regex(pattern.to_owned());
    Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map_err(Error::from_boxed)
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, fs};

    use serde::Deserialize;
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

    use super::*;
    use crate::fixtures::fixture;

    #[derive(Deserialize)]
    struct Cases {
        texts: Vec<String>,
        word_sizes: BTreeMap<String, Vec<Vec<usize>>>,
    }

    #[test]
    fn words_end_where_the_publishers_patterns_end_them() {
        let file = fs::read(fixture("pre_tokenizers/words.json")).unwrap();
        let Cases { texts, word_sizes } = serde_json::from_slice(&file).unwrap();
        for (name, sizes) in word_sizes {
            let steps = word_rule(&name).unwrap().steps;
            for (text, expected) in texts.iter().zip(sizes) {
                let mut words = PreTokenizedString::from(text.as_str());
                steps.iter().for_each(|step| step.pre_tokenize(&mut words).unwrap());
                // The last step writes each byte as one character.
                let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
                let actual = Vec::from_iter(words.iter().map(|word| word.0.chars().count()));
                assert_eq!(actual, expected, "{name}: {text:?}");
            }
        }
    }
}
