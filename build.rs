//! With the `cuda` feature: compiles `kernels/` into a fatbin to embed, and translates the kernels'
//! argument structs to Rust, so that the two sides cannot disagree.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

/// Machine code is built for Ampere, Ada, Hopper and both kinds of Blackwell. For a GPU that can run
/// none of it, the driver JIT-compiles the embedded `compute_80` PTX.
const ARCHITECTURES: &str = "80,89,90,100,120";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=kernels");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("arguments.rs"), translate(&fs::read_to_string("kernels/arguments.cuh")?))?;

    // Clippy needs no machine code, and compiling it takes minutes.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    if env::var_os("CLIPPY_ARGS").is_some() {
        println!("cargo::rustc-env=NVCC_VERSION=0.0");
        return Ok(fs::write(out.join("kernels.fatbin"), [])?);
    }

    let nvcc = setting("NVCC", "nvcc");
    let about = Command::new(&nvcc)
        .arg("--version")
        .output()
        .map_err(|error| format!("cannot run {nvcc} ({error}); set NVCC to nvcc 12.8 or later"))?;
    let about = String::from_utf8(about.stdout)?;
    let version = about.split("release ").nth(1).and_then(|rest| rest.split(',').next());
    println!("cargo::rustc-env=NVCC_VERSION={}", version.ok_or("nvcc gives no version")?);

    let architectures = setting("XINGSERVE_CUDA_ARCHITECTURES", ARCHITECTURES);
    let mut command = Command::new(&nvcc);
    command
        .args([
            "kernels/all.cu",
            "--fatbin",
            "-std=c++20",
            "--threads=0",
            "-Xfatbin=-compress-all",
            "-o",
        ])
        .arg(out.join("kernels.fatbin"));
    // nvcc must not fuse a multiply and an add into an FMA on its own, or the GEMV and GEMM kernels
    // could round differently.
    command.args(["--fmad=false", "-Xptxas=-warn-lmem-usage,-warn-spills"]);
    // The kernels use nothing newer than Ampere has, so one PTX serves for all.
    command.arg(format!(
        "-gencode=arch=compute_80,code=[compute_80,sm_{}]",
        architectures.replace(',', ",sm_")
    ));
    let output = command.output()?;
    String::from_utf8_lossy(&output.stderr)
        .lines()
        .for_each(|line| println!("cargo::warning={line}"));
    if output.status.success() { Ok(()) } else { Err("nvcc failed".into()) }
}

fn setting(variable: &str, default: &str) -> String {
    println!("cargo::rerun-if-env-changed={variable}");
    env::var(variable).unwrap_or_else(|_| default.to_owned())
}

/// Rust for `kernels/arguments.cuh`. Pointers become `u64` device addresses, and `int` becomes
/// `u32`.
fn translate(header: &str) -> String {
    let lines = header.lines().map(|line| line.split("//").next().unwrap_or_default());
    let code: String = lines.filter(|line| !line.starts_with('#')).collect();
    code.trim().split_terminator(';').map(translate_statement).collect()
}

fn translate_statement(statement: &str) -> String {
    let statement = statement.trim();
    if let Some(constant) = statement.strip_prefix("constexpr int ") {
        return format!("pub const {};\n", constant.replacen(" =", ": usize =", 1));
    }
    if let Some((kind, constant)) =
        statement.strip_prefix("constexpr ").and_then(|rest| rest.split_once(' '))
    {
        let fields = format!(": {kind} = bytemuck::must_cast([");
        return format!("pub const {};\n", constant.replace(" = {", &fields).replace('}', "])"));
    }
    if let Some((head, field)) = statement.split_once('{') {
        let derives = "#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]";
        return format!("#[repr(C)]\n{derives}\npub {head}{{\n{}", translate_statement(field));
    }
    let Some((kind, name)) = statement.trim_start_matches("const ").split_once(' ') else {
        return "}\n".to_owned();
    };
    let kind = match kind {
        pointer if pointer.ends_with('*') => "u64",
        "uint64_t" => "u64",
        "int" => "u32",
        "float" => "f32",
        other => other,
    };
    match name.split_once('[') {
        Some((name, len)) => format!("    pub {name}: [{kind}; {len},\n"),
        None => format!("    pub {name}: {kind},\n"),
    }
}
