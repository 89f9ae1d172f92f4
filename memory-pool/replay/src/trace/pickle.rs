//! Python's pickle format, protocols 2 to 5, read as plain data.
//!
//! The opcodes that import, call or build an object are refused, so nothing is ever executed.
//! Values are indices into flat tables: a shared value is stored once however often it is
//! referred to, and neither reading nor dropping recurses.

use std::io::{self, BufRead, Read};

const MAX_NESTING: u8 = 64;
/// PyTorch's own pickler puts a whole history under one mark. This many of its events would not
/// fit in [`MAX_DECODED_BYTES`].
const MAX_STACK: usize = 1 << 24;
const MAX_TEXT_BYTES: u64 = 16 << 20;
const MAX_DECODED_BYTES: usize = 2 << 30;
/// Look-ups are linear, so this bounds their cost. PyTorch's records have about a dozen keys.
const SEARCHED_KEYS: usize = 64;

pub(super) fn is_pickle(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Value {
    /// Anything that a trace has no use for: `None`, booleans, floats, bytes, negative numbers.
    Other,
    Number(u32),
    Text(u32),
    /// A list, tuple or set.
    List(u32),
    /// Keys and values in turn.
    Dict(u32),
}

#[derive(Default)]
struct Container {
    items: Vec<Value>,
    depth: u8,
}

/// A decoded pickle. Each accessor answers `None` or nothing for a value of another type.
pub(super) struct Pickle {
    pub(super) root: Value,
    numbers: Vec<u64>,
    texts: Vec<Box<str>>,
    containers: Vec<Container>,
}

impl Pickle {
    pub(super) fn decode(bytes: impl BufRead) -> Result<Self, String> {
        let (numbers, texts, containers, stack, marks, memo) = Default::default();
        let pickle = Self {
            root: Value::Other,
            numbers,
            texts,
            containers,
        };
        let mut decoder = Decoder {
            bytes,
            offset: 0,
            decoded_bytes: 0,
            pickle,
            stack,
            marks,
            memo,
        };
        loop {
            let offset = decoder.offset;
            if decoder
                .step()
                .map_err(|cause| format!("pickle, byte {offset}: {cause}"))?
            {
                return Ok(decoder.pickle);
            }
        }
    }

    pub(super) fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let Value::Dict(index) = dict else {
            return None;
        };
        let mut pairs = self.containers[index as usize]
            .items
            .chunks_exact(2)
            .take(SEARCHED_KEYS);
        pairs
            .find(|pair| self.as_text(pair[0]) == Some(key))
            .map(|pair| pair[1])
    }

    pub(super) fn number(&self, dict: Value, key: &str) -> Option<u64> {
        let Value::Number(index) = self.get(dict, key)? else {
            return None;
        };
        Some(self.numbers[index as usize])
    }

    pub(super) fn text(&self, dict: Value, key: &str) -> Option<&str> {
        self.as_text(self.get(dict, key)?)
    }

    pub(super) fn list(&self, dict: Value, key: &str) -> &[Value] {
        self.get(dict, key).map_or(&[], |list| self.items(list))
    }

    pub(super) fn items(&self, list: Value) -> &[Value] {
        let Value::List(index) = list else { return &[] };
        &self.containers[index as usize].items
    }

    /// How many distinct lists and dictionaries there are.
    pub(super) fn containers(&self) -> usize {
        self.containers.len()
    }

    fn as_text(&self, value: Value) -> Option<&str> {
        let Value::Text(index) = value else {
            return None;
        };
        Some(&self.texts[index as usize])
    }
}

struct Decoder<R> {
    bytes: R,
    offset: u64,
    decoded_bytes: usize,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

const UNDERFLOW: &str = "damaged: an opcode lacks its operands";
const TRUNCATED: &str = "the file is truncated";

impl<R: BufRead> Decoder<R> {
    /// Applies one opcode, and says whether it was the last. The comments give Python's names.
    fn step(&mut self) -> Result<bool, String> {
        let opcode = self.unsigned(1)? as u8;
        let value = match opcode {
            // NONE, NEWTRUE, NEWFALSE
            b'N' | 0x88 | 0x89 => Value::Other,
            // BINFLOAT
            b'G' => self.unsigned(8).map(|_| Value::Other)?,
            // BININT1, BININT2, BININT, LONG1
            b'K' => self.integer(1, false)?,
            b'M' => self.integer(2, false)?,
            b'J' => self.integer(4, true)?,
            0x8a => self
                .unsigned(1)
                .and_then(|len| self.integer(len as usize, true))?,
            // SHORT_BINUNICODE, BINUNICODE, BINUNICODE8, and Python 2's two kinds of string
            0x8c | b'U' => self.text(1)?,
            b'X' | b'T' => self.text(4)?,
            0x8d => self.text(8)?,
            // SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8
            b'C' => self.blob(1).map(|_| Value::Other)?,
            b'B' => self.blob(4).map(|_| Value::Other)?,
            0x8e | 0x96 => self.blob(8).map(|_| Value::Other)?,
            // EMPTY_DICT, then EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            b'}' => Value::Dict(self.container(self.stack.len())?),
            b']' | b')' | 0x8f => Value::List(self.container(self.stack.len())?),
            // TUPLE1 to TUPLE3, then TUPLE, FROZENSET
            0x85..=0x87 => Value::List(self.container(self.last(usize::from(opcode - 0x84))?)?),
            b't' | 0x91 => Value::List(self.marked().and_then(|start| self.container(start))?),
            // BINGET, LONG_BINGET
            b'h' => self.recall(1)?,
            b'j' => self.recall(4)?,
            // STOP
            b'.' => {
                self.pickle.root = self.stack[self.last(1)?];
                return Ok(true);
            }
            _ => return self.rearrange(opcode).map(|()| false),
        };
        if self.stack.len() == MAX_STACK {
            return Err(format!(
                "more than the limit of {MAX_STACK} values are open at once"
            ));
        }
        self.stack.push(value);
        Ok(false)
    }

    /// Applies an opcode that makes no value.
    fn rearrange(&mut self, opcode: u8) -> Result<(), String> {
        match opcode {
            // PROTO, FRAME
            0x80 => self.unsigned(1).map(drop),
            0x95 => self.unsigned(8).map(drop),
            // MARK
            b'(' if self.marks.len() == usize::from(MAX_NESTING) => Err(too_deep()),
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            // APPEND, SETITEM, then APPENDS, SETITEMS, ADDITEMS
            b'a' => self.extend(self.last(1)?),
            b's' => self.extend(self.last(2)?),
            b'e' | b'u' | 0x90 => self.marked().and_then(|start| self.extend(start)),
            // MEMOIZE, BINPUT, LONG_BINPUT
            0x94 => self.remember(self.memo.len() as u64),
            b'q' => self.unsigned(1).and_then(|index| self.remember(index)),
            b'r' => self.unsigned(4).and_then(|index| self.remember(index)),
            // Everything that names, calls or builds a Python object.
            b'c' | b'R' | b'b' | b'i' | b'o' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => Err(
                "it asks for Python code to be run, which is never done; a memory snapshot holds only plain data".into(),
            ),
            _ => Err(format!("damaged, or not plain data: opcode {opcode:#04x}")),
        }
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<(), String> {
        self.offset += buffer.len() as u64;
        self.bytes
            .read_exact(buffer)
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => TRUNCATED.into(),
                _ => error.to_string(),
            })
    }

    fn unsigned(&mut self, width: usize) -> Result<u64, String> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn integer(&mut self, width: usize, is_signed: bool) -> Result<Value, String> {
        let mut bytes = [0; 255];
        self.fill(&mut bytes[..width])?;
        let is_negative = is_signed && width > 0 && bytes[width - 1] >= 0x80;
        if is_negative || bytes[..width].iter().skip(8).any(|&byte| byte != 0) {
            return Ok(Value::Other);
        }
        self.charge(size_of::<u64>())?;
        self.pickle
            .numbers
            .push(u64::from_le_bytes(std::array::from_fn(|i| bytes[i])));
        Ok(Value::Number(self.pickle.numbers.len() as u32 - 1))
    }

    /// Bytes that follow their own length, which is `width` bytes wide.
    fn blob(&mut self, width: usize) -> Result<Vec<u8>, String> {
        let len = self.unsigned(width)?;
        if len > MAX_TEXT_BYTES {
            return Err(format!(
                "a string of {len} bytes is above the limit of {} MiB",
                MAX_TEXT_BYTES >> 20
            ));
        }
        let mut bytes = Vec::new();
        self.bytes
            .by_ref()
            .take(len)
            .read_to_end(&mut bytes)
            .map_err(|error| error.to_string())?;
        self.offset += len;
        if bytes.len() as u64 == len {
            Ok(bytes)
        } else {
            Err(TRUNCATED.into())
        }
    }

    fn text(&mut self, width: usize) -> Result<Value, String> {
        let text: Box<str> = String::from_utf8_lossy(&self.blob(width)?).into();
        self.charge(size_of::<Box<str>>() + text.len())?;
        self.pickle.texts.push(text);
        Ok(Value::Text(self.pickle.texts.len() as u32 - 1))
    }

    /// Where the last `count` values of the stack begin.
    fn last(&self, count: usize) -> Result<usize, String> {
        self.stack
            .len()
            .checked_sub(count)
            .ok_or_else(|| UNDERFLOW.into())
    }

    /// Where the values since the latest mark begin.
    fn marked(&mut self) -> Result<usize, String> {
        self.marks
            .pop()
            .filter(|&start| start <= self.stack.len())
            .ok_or_else(|| UNDERFLOW.into())
    }

    /// Makes a container of the stack's values from `start` on.
    fn container(&mut self, start: usize) -> Result<u32, String> {
        self.charge(size_of::<Container>())?;
        let index = self.pickle.containers.len() as u32;
        self.pickle.containers.push(Container::default());
        self.move_into(index, start).map(|()| index)
    }

    /// Adds the stack's values from `start` on to the container beneath them.
    fn extend(&mut self, start: usize) -> Result<(), String> {
        match start.checked_sub(1).map(|below| self.stack[below]) {
            Some(Value::List(index) | Value::Dict(index)) => self.move_into(index, start),
            _ => Err(UNDERFLOW.into()),
        }
    }

    fn move_into(&mut self, index: u32, start: usize) -> Result<(), String> {
        self.charge(size_of_val(&self.stack[start..]))?;
        let containers = &mut self.pickle.containers;
        let depths = self.stack[start..].iter().map(|value| match *value {
            Value::List(inner) | Value::Dict(inner) => containers[inner as usize].depth + 1,
            _ => 0,
        });
        let depth = depths.max().unwrap_or(0);
        if depth >= MAX_NESTING {
            return Err(too_deep());
        }
        let container = &mut containers[index as usize];
        container.depth = container.depth.max(depth);
        container.items.extend(self.stack.drain(start..));
        Ok(())
    }

    fn remember(&mut self, index: u64) -> Result<(), String> {
        // Picklers number their memo in order. Python 2's started from one.
        if index > self.memo.len() as u64 + 1 {
            return Err(format!("damaged: memo index {index} is out of order"));
        }
        let index = index as usize;
        if index >= self.memo.len() {
            self.charge(2 * size_of::<Value>())?;
            self.memo.resize(index + 1, Value::Other);
        }
        self.memo[index] = self.stack[self.last(1)?];
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<Value, String> {
        let index = self.unsigned(width)?;
        let value = self.memo.get(index as usize).copied();
        value.ok_or_else(|| format!("damaged: memo index {index} was never set"))
    }

    /// Counts decoded data against its limit, which also keeps every index within 32 bits.
    fn charge(&mut self, bytes: usize) -> Result<(), String> {
        self.decoded_bytes += bytes;
        if self.decoded_bytes > MAX_DECODED_BYTES {
            return Err(format!(
                "it decodes to more than the limit of {} GiB",
                MAX_DECODED_BYTES >> 30
            ));
        }
        Ok(())
    }
}

fn too_deep() -> String {
    format!("nesting is deeper than the limit of {MAX_NESTING}")
}
