//! `cargo xtask test-c`: C and C++ programs on the installed library, under AddressSanitizer.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sim_harness::Machine;

use crate::{install_c, shell};

#[derive(clap::Args)]
pub struct Args {
    /// Write `hetmem.h` anew, in place of checking that it is current
    #[arg(long)]
    update_header: bool,
}

const PROGRAMS: [(&str, &str, &str); 3] = [
    ("cc", "-std=c11", "example.c"),
    ("cc", "-std=c11", "pools.c"),
    ("c++", "-std=c++17", "streams.cpp"),
];
const FLAGS: &str =
    "-g -Wall -Wextra -Werror -pthread -fsanitize=address,undefined -fno-sanitize-recover=all";

pub fn run(args: &Args) -> Result<()> {
    check_header(args.update_header)?;
    shell::run(&mut install_c::cargo("test --locked --quiet --lib"))?;

    let scratch = tempfile::tempdir()?;
    let outside = scratch.path();
    let version = install_c::install(outside, "dev")?;
    for source in fs::read_dir(install_c::package().join("tests"))? {
        let source = source?;
        fs::copy(source.path(), outside.join(source.file_name()))?;
    }
    fs::write(outside.join("example.c"), manual_example()?)?;

    let machine = Machine::new().nvidia(2).amd(2).install()?;
    for is_static in [false, true] {
        let linking = link_flags(outside, is_static)?;
        for (compiler, standard, source) in PROGRAMS {
            println!(
                "{source}, with the {} library",
                if is_static { "static" } else { "shared" }
            );
            shell::run(
                Command::new(compiler)
                    .current_dir(outside)
                    .args([standard, source, "-o", "program"])
                    .arg(format!("-DVERSION={version:?}"))
                    .args(FLAGS.split(' '))
                    .args(&linking)
                    // The tests load the GPU drivers themselves.
                    .arg("-ldl"),
            )?;
            shell::run(machine.apply(Command::new(outside.join("program")).current_dir(outside)))?;
            let report = machine.take_report()?;
            let complaints = [report.violations, report.leaks].concat();
            ensure!(
                complaints.is_empty(),
                "the simulated driver says:\n{}",
                complaints.join("\n")
            );
        }
    }
    println!("The C library passed. Its GPU cases ran on the simulated driver.");
    Ok(())
}

fn check_header(update: bool) -> Result<()> {
    let path = install_c::package().join("include/hetmem.h");
    let current = shell::output(&mut install_c::cargo(
        "run --locked --quiet --example header",
    ))?;
    if update {
        fs::write(&path, &current)?;
    }
    ensure!(
        fs::read_to_string(&path)? == current,
        "{} is out of date; run `cargo xtask test-c --update-header`",
        path.display()
    );
    Ok(())
}

fn manual_example() -> Result<String> {
    let page = fs::read_to_string(shell::root().join("docs/c.md"))?;
    let code = page
        .split_once("```c\n")
        .and_then(|(_, rest)| rest.split_once("```"));
    Ok(code.context("docs/c.md has no example")?.0.to_owned())
}

/// Only the shared build is told where the library is at run time, so the other cannot be using it.
fn link_flags(prefix: &Path, is_static: bool) -> Result<Vec<String>> {
    let mut ask = Command::new("pkg-config");
    ask.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    ask.args(["--cflags", "--libs", "hetmem"])
        .args(is_static.then_some("--static"));
    let answer = shell::output(&mut ask)?;
    let flags = answer.split_whitespace().flat_map(|flag| match flag {
        "-lhetmem" if is_static => vec!["-l:libhetmem.a".to_owned()],
        "-lhetmem" => vec![
            flag.to_owned(),
            format!("-Wl,-rpath,{}/lib", prefix.display()),
        ],
        _ => vec![flag.to_owned()],
    });
    Ok(flags.collect())
}
