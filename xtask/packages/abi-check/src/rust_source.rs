//! Reading declarations out of Rust source: ours, and generated bindings.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{
    Attribute, FnArg, ForeignItem, Ident, Item, LitInt, LitStr, MetaNameValue, ReturnType,
    Signature, Token, Type,
};

use crate::interface::{Declaration, Interface, RENAMED, Shape};
use crate::rust_types::Scope;

/// The items of a file, or of every Rust file under a folder.
pub(crate) fn items(path: &Path) -> Result<Vec<Item>> {
    if path.is_dir() {
        let files = fs::read_dir(path)?.map(|entry| items(&entry?.path()));
        return Ok(files
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect());
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Ok(Vec::new());
    }
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(syn::parse_file(&text)
        .with_context(|| format!("cannot parse {}", path.display()))?
        .items)
}

pub(crate) fn is_vendor_name(name: &str) -> bool {
    let capital_after = |prefix| {
        name.strip_prefix(prefix)
            .is_some_and(|rest: &str| rest.starts_with(char::is_uppercase))
    };
    name.starts_with("CU")
        || name.starts_with("NVML_")
        || ["cu", "hip", "nvml"].into_iter().any(capital_after)
}

/// An item's own name and its `#[doc(alias)]`es.
fn names(name: &Ident, attributes: &[Attribute]) -> Vec<String> {
    let lists = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("doc"));
    let pairs = lists.filter_map(|list| {
        list.parse_args_with(Punctuated::<MetaNameValue, Token![,]>::parse_terminated)
            .ok()
    });
    let aliases = pairs.flatten().filter_map(|pair| match pair.value {
        syn::Expr::Lit(syn::ExprLit {
            lit: syn::Lit::Str(alias),
            ..
        }) => Some(alias.value()),
        _ => None,
    });
    aliases.chain([name.to_string()]).collect()
}

fn function<'a>(
    scope: &Scope,
    result: Option<&'a Type>,
    arguments: impl Iterator<Item = &'a FnArg>,
) -> Result<Declaration> {
    let mut shapes = vec![result.map_or(Ok(Shape::Void), |result| scope.shape(result))?];
    for argument in arguments {
        if let FnArg::Typed(argument) = argument {
            shapes.push(scope.shape(&argument.ty)?);
        }
    }
    Ok(Declaration::Function(shapes))
}

fn signature(scope: &Scope, signature: &Signature) -> (String, Result<Declaration>) {
    let result = match &signature.output {
        ReturnType::Type(_, result) => Some(&**result),
        ReturnType::Default => None,
    };
    (
        signature.ident.to_string(),
        function(scope, result, signature.inputs.iter()),
    )
}

type Found = Vec<(String, Result<Declaration>)>;

/// Rows of `fn a | b(arguments)`, then either `-> Result;` or a body that gives a result code.
fn function_rows(scope: &Scope, input: ParseStream) -> syn::Result<Found> {
    let mut found = Found::new();
    while !input.is_empty() {
        input.call(Attribute::parse_outer)?;
        input.parse::<Token![fn]>()?;
        let names = Punctuated::<Ident, Token![|]>::parse_separated_nonempty(input)?;
        let list;
        syn::parenthesized!(list in input);
        let arguments = Punctuated::<FnArg, Token![,]>::parse_terminated(&list)?;
        let result = match input.parse()? {
            ReturnType::Type(_, result) => input.parse::<Token![;]>().map(|_| *result)?,
            ReturnType::Default => {
                if input.parse::<Option<Token![|]>>()?.is_some() {
                    input.parse::<Ident>()?;
                    input.parse::<Token![|]>()?;
                }
                input.parse::<syn::Block>()?;
                syn::parse_quote!(c_int)
            }
        };
        found.extend(names.iter().map(|name| {
            (
                name.to_string(),
                function(scope, Some(&result), arguments.iter()),
            )
        }));
    }
    Ok(found)
}

/// Rows of `Variant = code, CUDA_NAME, hipName, "text";`.
fn error_rows(input: ParseStream) -> syn::Result<Found> {
    let mut found = Found::new();
    while !input.is_empty() {
        input.parse::<Ident>()?;
        input.parse::<Token![=]>()?;
        let code = input.parse::<LitInt>()?.base10_parse()?;
        while input.parse::<Token![,]>().is_ok() && !input.peek(LitStr) {
            found.push((
                input.parse::<Ident>()?.to_string(),
                Ok(Declaration::Constant(code)),
            ));
        }
        input.parse::<LitStr>()?;
        input.parse::<Token![;]>()?;
    }
    Ok(found)
}

fn declared(scope: &Scope, item: &Item) -> Result<Found> {
    let each = |names: Vec<String>, make: &dyn Fn() -> Result<Declaration>| {
        names.into_iter().map(|name| (name, make())).collect()
    };
    Ok(match item {
        Item::Const(item) => each(names(&item.ident, &item.attrs), &|| {
            scope.value(&item.expr).map(Declaration::Constant)
        }),
        Item::Struct(item) => each(names(&item.ident, &item.attrs), &|| {
            ensure!(
                item.attrs
                    .iter()
                    .any(|attribute| attribute.path().is_ident("repr")),
                "no `repr(C)`"
            );
            scope.layout(&item.ident.to_string())
        }),
        Item::Enum(item) => {
            let numbered = item
                .variants
                .iter()
                .filter_map(|variant| Some((&variant.ident, &variant.discriminant.as_ref()?.1)));
            numbered
                .map(|(name, value)| {
                    (
                        name.to_string(),
                        scope.value(value).map(Declaration::Constant),
                    )
                })
                .collect()
        }
        Item::Fn(item) if item.sig.abi.is_some() => vec![signature(scope, &item.sig)],
        Item::ForeignMod(block) => {
            let functions = block.items.iter().filter_map(|item| match item {
                ForeignItem::Fn(item) => Some(signature(scope, &item.sig)),
                _ => None,
            });
            functions.collect()
        }
        Item::Macro(item) => match item
            .mac
            .path
            .segments
            .last()
            .map(|last| last.ident.to_string())
            .as_deref()
        {
            Some("function_table" | "entry_points") => {
                (|input: ParseStream| function_rows(scope, input))
                    .parse2(item.mac.tokens.clone())?
            }
            Some("errors") => error_rows.parse2(item.mac.tokens.clone())?,
            _ => Found::new(),
        },
        _ => Found::new(),
    })
}

/// All that `items` declare under a vendor's name. Types may also come from `imports`.
pub(crate) fn ours(items: &[Item], imports: &[Item]) -> Result<Interface> {
    let scope = Scope::new(items.iter().chain(imports));
    let mut interface = Interface::new();
    for item in items {
        for (name, declaration) in declared(&scope, item)?
            .into_iter()
            .filter(|(name, _)| is_vendor_name(name))
        {
            let declaration = declaration.with_context(|| format!("cannot read {name}"))?;
            interface.push((name, declaration));
        }
    }
    Ok(interface)
}

/// What generated bindings declare, less whatever is too intricate for us to have used.
pub(crate) fn bindings(items: &[Item]) -> Result<Interface> {
    let scope = Scope::new(items);
    let mut interface = Interface::new();
    for item in items {
        if let Item::Type(alias) = item
            && let Ok(Shape::Record(_)) = scope.shape(&alias.ty)
        {
            interface.push((
                alias.ident.to_string(),
                scope.layout(&alias.ident.to_string())?,
            ));
        }
        for (name, mut declaration) in declared(&scope, item)? {
            if let Ok(Declaration::Layout(_, fields)) = &mut declaration {
                for (_, ours, theirs) in RENAMED.iter().filter(|row| row.0 == name) {
                    let place = fields.remove(*theirs);
                    fields.extend(place.map(|place| (ours.to_string(), place)));
                }
            }
            // bindgen puts an enum's name before each of its constants.
            let start = name.rfind("_hip").map_or(0, |at| at + 1);
            interface
                .extend(declaration.map(|declaration| (name[start..].to_owned(), declaration)));
        }
    }
    Ok(interface)
}
