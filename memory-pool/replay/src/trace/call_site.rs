//! The label of a block in a PyTorch snapshot: the place in the program that allocated it.

use super::pickle::{Pickle, Value};

const SEARCHED_FRAMES: usize = 256;
/// The parts of PyTorch that allocate and whose names do not begin with an underscore.
const MODULES: [&str; 14] = [
    "amp",
    "ao",
    "autograd",
    "cuda",
    "distributed",
    "distributions",
    "functional.py",
    "fx",
    "jit",
    "nn",
    "optim",
    "serialization.py",
    "storage.py",
    "utils",
];

/// The innermost Python frame outside PyTorch itself, or failing that the innermost of all.
pub(super) fn call_site(pickle: &Pickle, record: Value) -> Option<String> {
    let short = |text: &str| text[..text.floor_char_boundary(128)].to_owned();
    let mut frames = pickle
        .list(record, "frames")
        .iter()
        .take(SEARCHED_FRAMES)
        .filter_map(|&frame| {
            let path = pickle
                .text(frame, "filename")
                .filter(|path| path.ends_with(".py") && path.len() <= 4096)?;
            Some((path, frame))
        });
    let innermost = frames.clone().next()?;
    let (path, frame) = frames
        .find(|(path, _)| !is_in_pytorch(path))
        .unwrap_or(innermost);
    let file = short(path.rsplit(['/', '\\']).next()?);
    let (line, function) = (
        pickle.number(frame, "line")?,
        short(pickle.text(frame, "name")?),
    );
    Some(format!("{file}:{line} {function}"))
}

/// People also name environments and projects `torch`, so that folder alone proves nothing.
fn is_in_pytorch(path: &str) -> bool {
    const SEPARATORS: [char; 2] = ['/', '\\'];
    // Installed packages lie in `site-packages`, or on Debian in `dist-packages`.
    if let Some((folder, inside)) = path.rsplit_once("-packages")
        && (folder.ends_with("site") || folder.ends_with("dist"))
    {
        return inside.split(SEPARATORS).nth(1) == Some("torch");
    }
    // A source checkout, or a path that a build system has made relative.
    let parts = || path.split(SEPARATORS);
    path.contains("torch")
        && parts().zip(parts().skip(1)).any(|pair| match pair {
            ("pytorch", "torch") => true,
            ("torch", module) => module.starts_with('_') || MODULES.contains(&module),
            _ => false,
        })
}

#[cfg(test)]
mod tests {
    use super::is_in_pytorch;

    #[test]
    fn pytorch_is_told_from_other_folders_of_its_name() {
        for (path, expected) in [
            ("/usr/lib/python3/dist-packages/torch/hub.py", true),
            (r"C:\envs\torch\Lib\site-packages\torch\nn\init.py", true),
            ("/src/pytorch/torch/hub.py", true),
            ("torch/_tensor.py", true),
            ("/build/torch/nn/init.py", true),
            ("/envs/torch/lib/python3.11/runpy.py", false),
            ("/venv/site-packages/keras/backend/torch/nn/core.py", false),
            ("/venv/site-packages/torchvision/ops/misc.py", false),
            ("/home/me/torch/train.py", false),
        ] {
            assert_eq!(is_in_pytorch(path), expected, "{path}");
        }
    }
}
