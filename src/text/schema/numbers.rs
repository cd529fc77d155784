//! The conditions on a number: its range, `multipleOf`, and whether it is an integer. They are
//! written for llguidance in a form that avoids the cases which its arithmetic gets wrong.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use serde_json::{Number, Value as Json, json};

/// Up to this size, an `f64` holds every integer exactly.
const EXACT: f64 = (1u64 << 53) as f64;
/// The largest and smallest sizes of a bound that llguidance can take. It counts in 64 bits, and
/// nests a regex group for each digit of a fraction.
const LARGEST: f64 = 999_999_999_999_999_872.0;
const SMALLEST: f64 = 1e-40;
/// llguidance takes remainders in 32 bits, which limits a `multipleOf` to this many decimals.
const DECIMALS: i32 = 8;
const UNITS_IN_ONE: u128 = 10u128.pow(DECIMALS as u32);
/// The most that the digits of a `multipleOf` may come to for llguidance, which searches through
/// the remainders for a way to end a number.
pub const MAX_DIVISOR: u128 = 10_000;
/// Multiples are written as an `enum`, which is exact at any size, if a range has about this few.
const FEW_MULTIPLES: i128 = 256;
/// For a step above `MAX_DIVISOR`, about this many multiples are listed: those nearest to zero.
const MAX_LISTED: i128 = 2048;

#[derive(Clone, Copy)]
pub enum Side {
    Lower,
    Upper,
}

/// A lower bound. An upper one is kept as the lower bound of the negated number.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Bound {
    value: f64,
    is_exclusive: bool,
}

impl Bound {
    fn admits(self, value: f64) -> bool {
        value > self.value || value == self.value && !self.is_exclusive
    }

    fn inclusive(value: f64) -> Self {
        Self { value, is_exclusive: false }
    }

    fn for_integers(self) -> Self {
        let next =
            if self.value.abs() < EXACT { self.value.floor() + 1.0 } else { self.value.next_up() };
        Self::inclusive(if self.is_exclusive { next } else { self.value.ceil() })
    }

    /// Tightens a bound that is too large or too near zero for llguidance.
    fn within_reach(self) -> Self {
        match self.value {
            value if value < -LARGEST => Self::inclusive(-LARGEST),
            value if value != 0.0 && value.abs() < SMALLEST => {
                Self::inclusive(if value < 0.0 { 0.0 } else { SMALLEST })
            }
            _ => self,
        }
    }
}

/// `digits` times ten to the power of `exponent`, without its sign.
#[derive(Clone, Copy, PartialEq)]
struct Decimal {
    digits: u128,
    exponent: i32,
}

impl Decimal {
    fn of(number: &Number) -> Self {
        let text = match number.as_i128() {
            Some(integer) => format!("{:e}", integer.abs()),
            None => format!("{:e}", number.as_f64().unwrap_or_default().abs()),
        };
        let (digits, exponent) = text.split_once('e').unwrap_or_default();
        let digits = digits.replace('.', "");
        let exponent = exponent.parse::<i32>().unwrap_or_default() + 1 - digits.len() as i32;
        Self { digits: digits.parse().unwrap_or_default(), exponent }
    }

    /// The least multiple of this number that is also a multiple of `10^exponent`, in units of
    /// `10^exponent`. For 0.25 and the exponent -1, that is 0.5, so the result is 5.
    fn in_units(self, exponent: i32) -> Option<u128> {
        if self.exponent >= exponent {
            return self.digits.checked_mul(10u128.checked_pow(self.exponent.abs_diff(exponent))?);
        }
        let shift = 0..self.exponent.abs_diff(exponent);
        Some(shift.fold(self.digits, |digits, _| digits / gcd(digits, 10)))
    }

    fn divides(self, other: Self) -> bool {
        other.digits == 0
            || self.in_units(other.exponent).is_some_and(|step| other.digits.is_multiple_of(step))
    }
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[derive(Clone, Default, PartialEq)]
pub struct Numbers {
    pub is_integer: bool,
    bounds: [Option<Bound>; 2],
    /// The value of each `multipleOf`.
    steps: Vec<Decimal>,
}

impl Numbers {
    pub fn bound(&mut self, side: Side, number: &Number, is_exclusive: bool) {
        let sign = [1.0, -1.0][side as usize];
        let value = number.as_f64().unwrap_or_default() * sign;
        // Such a large bound may have been rounded either way, so it is tightened to be safe.
        let bound =
            if value.abs() > EXACT || number.as_i128().is_some_and(|n| n.abs() > EXACT as i128) {
                Bound::inclusive(value.next_up().next_up())
            } else {
                Bound { value, is_exclusive }
            };
        let known = &mut self.bounds[side as usize];
        if *known < Some(bound) {
            *known = Some(bound);
        }
    }

    pub fn step_by(&mut self, step: &Number) {
        self.steps.push(Decimal::of(step));
    }

    /// The ranges that are left between `holes`.
    pub fn around<'a>(&self, holes: impl Iterator<Item = &'a Number>) -> Vec<Self> {
        let mut holes = Vec::from_iter(holes);
        holes.sort_by(|a, b| {
            a.as_f64().unwrap_or_default().total_cmp(&b.as_f64().unwrap_or_default())
        });
        let (mut ranges, mut rest) = (Vec::new(), self.clone());
        for hole in holes {
            let mut below = rest.clone();
            below.bound(Side::Upper, hole, true);
            ranges.push(below);
            rest.bound(Side::Lower, hole, true);
        }
        ranges.push(rest);
        ranges
    }

    fn tight_bounds(&self) -> [Option<Bound>; 2] {
        self.bounds.map(|bound| bound.map(|b| if self.is_integer { b.for_integers() } else { b }))
    }

    pub fn is_empty(&self) -> bool {
        is_empty(self.tight_bounds())
    }

    pub fn contains(&self, number: &Number) -> bool {
        let value = number.as_f64().unwrap_or_default();
        is_within(self.bounds, value)
            && (!self.is_integer || value.fract() == 0.0)
            && self.steps.iter().all(|step| step.divides(Decimal::of(number)))
    }

    /// Weaker forms to try in order: without either bound, without both, and last without the steps.
    pub fn loosened(&self) -> impl Iterator<Item = Self> {
        let [lower, upper] = self.bounds;
        let bounded = [[None, upper], [lower, None], [None, None]];
        let plain = Self { is_integer: self.is_integer, ..Self::default() };
        bounded.map(|bounds| Self { bounds, ..self.clone() }).into_iter().chain([plain])
    }

    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    /// A schema for llguidance, or `false` if no number fits.
    pub fn write(&self) -> Result<Json> {
        let mut bounds = self.tight_bounds().map(|bound| bound.map(Bound::within_reach));
        ensure!(
            !is_empty(bounds) && bounds.iter().flatten().all(|bound| bound.value <= LARGEST),
            "a minimum or maximum leaves only numbers above 1e18 or below {SMALLEST:e} in size"
        );
        // In a range narrower than 1, llguidance admits an integer bound even if it is exclusive.
        // So such a bound moves slightly inwards.
        if let [Some(lower), Some(upper)] = &mut bounds {
            let width = -upper.value - lower.value;
            for bound in [lower, upper] {
                if width < 1.0 && bound.is_exclusive && bound.value.fract() == 0.0 {
                    let step = 10f64.powi(width.log10().floor() as i32 - 9);
                    *bound = Bound::inclusive((bound.value + step).max(bound.value.next_up()));
                }
            }
        }
        let mut schema = json!({"type": if self.is_integer { "integer" } else { "number" }});
        let names = [["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]];
        for ((bound, names), sign) in bounds.into_iter().zip(names).zip([1.0, -1.0]) {
            if let Some(Bound { value, is_exclusive }) = bound {
                // Adding zero turns a negative zero into a plain one.
                schema[names[usize::from(is_exclusive)]] = json!(value * sign + 0.0);
            }
        }
        if !self.steps.is_empty() {
            let units = self.step_in_units().context("multipleOf is too large")?;
            let (counts, divisor) = (counts_within(units, bounds), divisor(units));
            if divisor.is_none() || counts.end() - counts.start() <= FEW_MULTIPLES {
                let all = list_multiples(units, counts, bounds);
                let is_exact = self.steps.iter().all(|step| step.exponent >= -DECIMALS);
                ensure!(is_exact || !all.is_empty(), "multipleOf has over {DECIMALS} decimals");
                return Ok(if all.is_empty() { json!(false) } else { json!({"enum": all}) });
            }
            schema["multipleOf"] = json!(divisor);
        }
        Ok(schema)
    }

    /// The least common multiple of the steps that has at most `DECIMALS` decimals, in units of the
    /// last decimal.
    fn step_in_units(&self) -> Option<u128> {
        self.steps.iter().try_fold(if self.is_integer { UNITS_IN_ONE } else { 1 }, |all, step| {
            let step = step.in_units(-DECIMALS)?;
            (all / gcd(all, step)).checked_mul(step)
        })
    }
}

fn is_empty(bounds: [Option<Bound>; 2]) -> bool {
    matches!(bounds, [Some(lower), Some(upper)] if !(lower.admits(-upper.value) && upper.admits(-lower.value)))
}

fn is_within([lower, upper]: [Option<Bound>; 2], value: f64) -> bool {
    lower.is_none_or(|lower| lower.admits(value)) && upper.is_none_or(|upper| upper.admits(-value))
}

/// The factors by which a step of `units` stays within `bounds`, and perhaps one more at each end.
fn counts_within(units: u128, bounds: [Option<Bound>; 2]) -> RangeInclusive<i128> {
    let step = units as f64 / UNITS_IN_ONE as f64;
    let [first, last] = bounds.map(|bound| (bound.map_or(-LARGEST, |b| b.value) / step).floor());
    first as i128..=-last as i128
}

fn list_multiples(
    units: u128,
    counts: RangeInclusive<i128>,
    bounds: [Option<Bound>; 2],
) -> Vec<Json> {
    let multiple = |count: i128| {
        let text = format!("{}e-{DECIMALS}", count.checked_mul(units.try_into().ok()?)?);
        let value: f64 = text.parse().ok().filter(|&value| is_within(bounds, value))?;
        let integer = (value.fract() == 0.0).then(|| Number::from(value as i64));
        let number = integer.or(Number::from_f64(value)).filter(is_writable)?;
        Decimal { digits: units, exponent: -DECIMALS }
            .divides(Decimal::of(&number))
            .then(|| number.into())
    };
    let (first, last) = counts.into_inner();
    let first = first.max((-MAX_LISTED / 2).min(last - MAX_LISTED));
    (first..=last.min(first + MAX_LISTED)).filter_map(multiple).collect()
}

/// The `multipleOf` to give llguidance for a step of `units`. llguidance finds the digits by
/// multiplying by ten until no fraction is left, which fails for 0.07 but works for a neighbouring
/// float.
fn divisor(units: u128) -> Option<f64> {
    let decimals =
        (0..=DECIMALS as u32).find(|&n| units.is_multiple_of(UNITS_IN_ONE / 10u128.pow(n)))?;
    let digits =
        Some(units / (UNITS_IN_ONE / 10u128.pow(decimals))).filter(|&n| n <= MAX_DIVISOR)?;
    let nearest = digits as f64 / 10f64.powi(decimals as i32);
    let neighbours =
        [0, -1, 1, -2, 2].map(|ulps| f64::from_bits(nearest.to_bits().wrapping_add_signed(ulps)));
    neighbours
        .into_iter()
        .find(|&step| (0..decimals).fold(step, |step, _| step * 10.0) == digits as f64)
}

/// Whether llguidance, which holds a constant as a float, writes the same number.
pub fn is_writable(number: &Number) -> bool {
    let value = number.as_f64().unwrap_or_default();
    match number.as_i128() {
        Some(integer) => value as i128 == integer && value.abs() <= LARGEST,
        None => value.abs() <= EXACT,
    }
}
