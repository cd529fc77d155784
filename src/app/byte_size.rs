//! Sizes in bytes, as people type them.

const EXPECTED: &str = "expected a size such as 500MB, 20GB or 20GiB";

/// `G` and `GB` are powers of 1000, and `Gi` and `GiB` are powers of 1024. Case does not matter.
pub fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number: f64 = number.trim().parse().map_err(|_| EXPECTED)?;
    if number <= 0.0 {
        return Err("the size must be above 0".to_owned());
    }
    if unit.is_empty() {
        return Err(format!("the size needs a unit, as in {number}MB or {number}GB"));
    }
    let prefix = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = prefix.strip_suffix('i').map_or((prefix, 1000), |prefix| (prefix, 1024));
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix);
    let unit_bytes = u64::pow(base, power.ok_or(EXPECTED)? as u32);
    Ok((number * unit_bytes as f64).round() as u64)
}

pub fn parse_or_zero(text: &str) -> Result<u64, String> {
    if text.trim() == "0" { Ok(0) } else { parse(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_a_decimal_or_a_binary_unit() {
        for (text, bytes) in [
            ("500M", 500_000_000),
            ("20GB", 20_000_000_000),
            (" 20 gb ", 20_000_000_000),
            ("20GiB", 20 << 30),
            ("512Mi", 512 << 20),
            ("1.5T", 1_500_000_000_000),
            ("64k", 64_000),
            ("900B", 900),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        assert_eq!(parse("20").unwrap_err(), "the size needs a unit, as in 20MB or 20GB");
        for text in ["", "GB", "0", "0GB", "-1GB", "1,5GB", "20 pages", "inf", "nan", "1e9", "2é"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
