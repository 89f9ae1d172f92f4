//! Asking the C compiler what a header declares.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::interface::{Declaration, Interface, RENAMED, Shape};

fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The result and argument types of each function, by symbol, from gcc's `-aux-info` listing.
fn prototypes(listing: &str) -> BTreeMap<&str, Vec<&str>> {
    let parsed = listing.lines().filter_map(|line| {
        let (head, arguments) = line
            .split_once("*/ extern ")?
            .1
            .strip_suffix(");")?
            .split_once(" (")?;
        let (result, name) = head.split_at(head.rfind([' ', '*'])? + 1);
        let arguments = arguments
            .split(", ")
            .filter(|argument| !matches!(*argument, "void" | "/* ??? */"));
        Some((name, [result].into_iter().chain(arguments).collect()))
    });
    parsed.collect()
}

/// The C expressions whose values describe the header's side of one of our declarations.
fn questions(
    name: &str,
    ours: &Declaration,
    types: &[&str],
    words: &BTreeSet<&str>,
) -> Vec<String> {
    match ours {
        Declaration::Constant(_) => vec![name.to_owned()],
        Declaration::Layout(_, fields) => {
            let places = fields.keys().flat_map(|field| {
                let renamed = RENAMED
                    .iter()
                    .find(|row| (row.0, row.1) == (name, field) && words.contains(row.2));
                let field = renamed.map_or(field.as_str(), |row| row.2);
                [
                    format!("__builtin_offsetof({name}, {field})"),
                    format!("sizeof((({name} *)0)->{field})"),
                ]
            });
            [format!("sizeof({name})")]
                .into_iter()
                .chain(places)
                .collect()
        }
        Declaration::Function(shapes) => {
            let each = types.iter().enumerate().flat_map(|(at, ty)| {
                let value = format!("*(__typeof__({ty}) *)0");
                // A handle points to an incomplete type, so ask only where we claim to know.
                let typed =
                    matches!(shapes.get(at), Some(Shape::Pointer(Some(_)))) && ty.ends_with('*');
                let target = if typed {
                    format!("sizeof(*{value})")
                } else {
                    "0".into()
                };
                [
                    format!("__builtin_classify_type({value})"),
                    format!("sizeof({value})"),
                    target,
                ]
            });
            each.collect()
        }
    }
}

fn declaration(ours: &Declaration, answers: &[i128]) -> Result<Declaration> {
    let sizes: Vec<usize> = answers.iter().map(|&answer| answer as usize).collect();
    Ok(match ours {
        Declaration::Constant(_) => Declaration::Constant(answers[0]),
        Declaration::Layout(_, fields) => {
            let places = sizes[1..].chunks(2).map(|place| (place[0], place[1]));
            Declaration::Layout(sizes[0], fields.keys().cloned().zip(places).collect())
        }
        Declaration::Function(_) => {
            // The numbers are those of gcc's `enum type_class`.
            let shapes = sizes.chunks(3).map(|answer| match *answer {
                [1..=4, size, _] => Ok(Shape::Integer(size)),
                [5, _, target] => Ok(Shape::Pointer((target > 0).then_some(target))),
                [8, size, _] => Ok(Shape::Float(size)),
                [12 | 13, size, _] => Ok(Shape::Record(size)),
                _ => bail!("a type of unknown class: {answer:?}"),
            });
            Declaration::Function(shapes.collect::<Result<_>>()?)
        }
    })
}

/// The header's side of each of `wanted`, or `None` where it has no such name.
pub(crate) fn describe(
    include: &Path,
    header: &str,
    wanted: &Interface,
    scratch: &Path,
) -> Result<Vec<Option<Declaration>>> {
    let [source, listing, probe] =
        ["probe.c", "prototypes.txt", "probe"].map(|name| scratch.join(name));
    let gcc = || {
        let mut gcc = Command::new("gcc");
        gcc.args(["-w", "-D__HIP_PLATFORM_AMD__", "-I"])
            .arg(include)
            .arg(&source);
        gcc
    };
    let mut program = format!("#include <stdio.h>\n#include <{header}>\n");
    fs::write(&source, &program)?;
    let text = output(gcc().args(["-E", "-dD"]))?;
    let words: BTreeSet<&str> = text
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .collect();
    output(gcc().args(["-fsyntax-only", "-aux-info"]).arg(&listing))?;
    let listing = fs::read_to_string(listing)?;
    let prototypes = prototypes(&listing);

    program += "int main(void) {\n";
    for (name, ours) in wanted {
        let types = prototypes.get(name.as_str());
        let known = if matches!(ours, Declaration::Function(_)) {
            types.is_some()
        } else {
            words.contains(name.as_str())
        };
        if known {
            for question in questions(name, ours, types.map_or(&[], Vec::as_slice), &words) {
                writeln!(program, "  printf(\"%lld \", (long long)({question}));")?;
            }
        }
        program += "  puts(\"\");\n";
    }
    fs::write(&source, program + "}\n")?;
    output(gcc().arg("-o").arg(&probe))?;
    let answers = output(&mut Command::new(probe))?;
    let described = wanted.iter().zip(answers.lines()).map(|((_, ours), line)| {
        let answers = line
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<Vec<_>, _>>()?;
        (!answers.is_empty())
            .then(|| declaration(ours, &answers))
            .transpose()
    });
    described.collect()
}
