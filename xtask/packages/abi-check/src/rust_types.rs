//! Sizes and layouts of Rust types, by the rules of `repr(C)`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use syn::ext::IdentExt;
use syn::{Expr, Field, GenericArgument, Item, Lit, PathArguments, Type, UnOp};

use crate::interface::{Declaration, Shape};

const WORD: usize = size_of::<usize>();

/// The items that types and constants are looked up in, by name.
#[derive(Default)]
pub(crate) struct Scope<'a>(BTreeMap<String, &'a Item>);

struct Measure {
    shape: Shape,
    size: usize,
    align: usize,
    fields: BTreeMap<String, (usize, usize)>,
}

fn scalar(shape: Shape, size: usize) -> Measure {
    Measure {
        shape,
        size,
        align: size.max(1),
        fields: BTreeMap::new(),
    }
}

impl<'a> Scope<'a> {
    /// Of two items with one name, the first counts.
    pub(crate) fn new(items: impl IntoIterator<Item = &'a Item>) -> Self {
        let mut scope = Self::default();
        for item in items {
            let name = match item {
                Item::Const(item) => &item.ident,
                Item::Enum(item) => &item.ident,
                Item::Struct(item) => &item.ident,
                Item::Type(item) => &item.ident,
                Item::Union(item) => &item.ident,
                _ => continue,
            };
            scope.0.entry(name.to_string()).or_insert(item);
        }
        scope
    }

    pub(crate) fn value(&self, expression: &Expr) -> Result<i128> {
        match expression {
            Expr::Lit(literal) if let Lit::Int(number) = &literal.lit => Ok(number.base10_parse()?),
            Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => Ok(-self.value(&unary.expr)?),
            Expr::Path(path)
                if let Some(Item::Const(item)) = path
                    .path
                    .get_ident()
                    .and_then(|name| self.0.get(&name.to_string())) =>
            {
                self.value(&item.expr)
            }
            _ => bail!("not a plain number"),
        }
    }

    pub(crate) fn shape(&self, ty: &Type) -> Result<Shape> {
        Ok(self.measure(ty)?.shape)
    }

    pub(crate) fn layout(&self, name: &str) -> Result<Declaration> {
        self.named(name)
            .map(|measure| Declaration::Layout(measure.size, measure.fields))
    }

    fn pointer(&self, target: &Type) -> Result<Measure> {
        let size = self.measure(target)?.size;
        Ok(scalar(Shape::Pointer((size > 0).then_some(size)), WORD))
    }

    fn measure(&self, ty: &Type) -> Result<Measure> {
        let segment = match ty {
            // Only the outermost pointer's target is measured, so that a recursive type ends.
            Type::Ptr(pointer) if matches!(*pointer.elem, Type::Ptr(_)) => {
                return Ok(scalar(Shape::Pointer(Some(WORD)), WORD));
            }
            Type::Ptr(pointer) => return self.pointer(&pointer.elem),
            Type::Array(array) => {
                let element = self.measure(&array.elem)?;
                let size = element.size * usize::try_from(self.value(&array.len)?)?;
                return Ok(Measure {
                    shape: Shape::Record(size),
                    size,
                    ..element
                });
            }
            Type::Path(path) => path.path.segments.last().context("an empty path")?,
            _ => bail!("not a C type"),
        };
        let argument = match &segment.arguments {
            PathArguments::AngleBracketed(list) => list.args.first(),
            _ => None,
        };
        match (segment.ident.to_string().as_str(), argument) {
            // The simulated driver's names for `*const T` and `*mut T`.
            ("In" | "Out", Some(GenericArgument::Type(target))) => self.pointer(target),
            ("Option", Some(GenericArgument::Type(Type::BareFn(_)))) => {
                Ok(scalar(Shape::Pointer(None), WORD))
            }
            (name, _) => self.named(name),
        }
    }

    fn named(&self, name: &str) -> Result<Measure> {
        let integer = |size| Ok(scalar(Shape::Integer(size), size));
        match (name, self.0.get(name)) {
            ("c_void", _) => Ok(scalar(Shape::Void, 0)),
            ("bool" | "u8" | "i8" | "c_char" | "c_schar" | "c_uchar", _) => integer(1),
            ("u16" | "i16" | "c_short" | "c_ushort", _) => integer(2),
            ("u32" | "i32" | "c_int" | "c_uint", _) | (_, Some(Item::Enum(_))) => integer(4),
            ("u64" | "i64" | "c_longlong" | "c_ulonglong", _) => integer(8),
            ("usize" | "isize" | "c_long" | "c_ulong", _) => integer(WORD),
            ("f32", _) => Ok(scalar(Shape::Float(4), 4)),
            ("f64", _) => Ok(scalar(Shape::Float(8), 8)),
            (_, Some(Item::Type(alias))) => self.measure(&alias.ty),
            (_, Some(Item::Struct(item))) => self.record(item.fields.iter(), false),
            (_, Some(Item::Union(item))) => self.record(item.fields.named.iter(), true),
            _ => bail!("the type {name} is unknown"),
        }
    }

    fn record<'f>(
        &self,
        fields: impl Iterator<Item = &'f Field>,
        overlaid: bool,
    ) -> Result<Measure> {
        let (mut end, mut align, mut places) = (0_usize, 1, BTreeMap::new());
        for field in fields {
            let inner = match field.ty {
                Type::Ptr(_) => scalar(Shape::Pointer(None), WORD),
                _ => self.measure(&field.ty)?,
            };
            let offset = if overlaid {
                0
            } else {
                end.next_multiple_of(inner.align)
            };
            (end, align) = (end.max(offset + inner.size), align.max(inner.align));
            let name = field
                .ident
                .as_ref()
                .map_or("_".into(), |name| name.unraw().to_string());
            if name.starts_with("__bindgen_anon") {
                places.extend(
                    inner
                        .fields
                        .into_iter()
                        .map(|(name, (at, size))| (name, (offset + at, size))),
                );
            } else if !name.starts_with('_') {
                places.insert(name.trim_end_matches('_').to_owned(), (offset, inner.size));
            }
        }
        let size = end.next_multiple_of(align);
        Ok(Measure {
            shape: Shape::Record(size),
            size,
            align,
            fields: places,
        })
    }
}
