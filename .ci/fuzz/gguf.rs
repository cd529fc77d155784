#![no_main]

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    let scratch = std::env::temp_dir().join(format!("xingserve-fuzz-{}.gguf", std::process::id()));
    let _ = xingserve::fuzzing::gguf(header, &scratch);
    let _ = std::fs::remove_file(scratch);
});
