//! Sizes and times as people write them.

use std::time::Duration;

const BINARY_UNITS: [(&str, usize); 4] =
    [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];

pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: usize = match unit {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err("write a size such as 4096, 32KiB or 1.5GiB".into()),
    };
    let number: f64 =
        number.trim().parse().map_err(|_| "write a size such as 4096, 32KiB or 1.5GiB")?;
    let bytes = number * unit as f64;
    if !(1.0..=(1u64 << 47) as f64).contains(&bytes) || (unit == 1 && bytes.fract() != 0.0) {
        return Err("a size is a whole number of bytes, from 1 to 128TiB".into());
    }
    Ok(bytes.round() as usize)
}

pub fn format_size(bytes: usize) -> String {
    match BINARY_UNITS.into_iter().find(|&(_, unit)| bytes >= unit) {
        Some((name, unit)) if bytes.is_multiple_of(unit) => format!("{} {name}", bytes / unit),
        Some((name, unit)) => format!("{:.2} {name}", bytes as f64 / unit as f64),
        None => format!("{bytes} B"),
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.trim().trim_end_matches('s').parse() {
        Ok(seconds) if (0.001..=1e7).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("write a number of seconds, from 0.001 to 10000000".into()),
    }
}

pub fn parse_count(text: &str) -> Result<usize, String> {
    match text.trim().parse::<u32>() {
        Ok(count @ 1..) => Ok(count as usize),
        _ => Err(format!("write a whole number, from 1 to {}", u32::MAX)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        for text in ["32768", "32KiB", " 32 kib ", "32k", "32_768B", "0.03125MiB"] {
            assert_eq!(parse_size(text), Ok(32768), "{text}");
        }
        assert_eq!(parse_size("2MB"), Ok(2_000_000));
        for text in ["", "0", "-4", "1.5", "KiB", "4 pages", "nan", "1e3", "999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_unit() {
        let printed = [100, 32768, 3 << 29].map(format_size);
        assert_eq!(printed, ["100 B", "32 KiB", "1.50 GiB"]);
    }
}
