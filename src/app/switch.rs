//! Reads on and off, in the spellings that llama-server and compose files use.

pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "on" | "enabled" | "yes" => Ok(true),
        "0" | "false" | "off" | "disabled" | "no" | "" => Ok(false),
        _ => Err("expected on or off".to_owned()),
    }
}

pub fn switch_or_auto(text: &str) -> Result<Option<bool>, String> {
    (text != "auto" && text != "-1").then(|| switch(text)).transpose()
}
