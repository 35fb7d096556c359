//! Changes a template's source before it is compiled, and refuses one that the compiler could not cope with.

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::bounds::invalid;

/// In one tag. The compiler's time grows with their square, and it recurses for each.
const MAX_OPERATORS: usize = 1_000;
/// It recurses for each of these too.
const MAX_ELIFS: usize = 10_000;

pub(super) struct Rewritten {
    pub source: String,
    pub elifs: usize,
}

/// Lines keep their numbers. The compiler reports a mistake in the syntax.
pub(super) fn rewritten(source: &str, syntax: SyntaxConfig) -> Result<Rewritten, Error> {
    let (mut output, mut copied) = (String::new(), 0);
    let (mut previous, mut operators, mut elifs) = (Token::BlockEnd, 0, 0);
    for (token, span) in tokenize(source, false, syntax).map_while(Result::ok) {
        let starts_item = matches!(
            previous,
            Token::Comma | Token::Colon | Token::ParenOpen | Token::BracketOpen | Token::BraceOpen
        );
        let replacement = match (&previous, &token) {
            // It marks the assistant's text for training, and is otherwise a plain scope.
            (Token::BlockStart, Token::Ident("generation")) => Some("with"),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith"),
            // The compiler would work out a product of constants, however large, where nothing guards it.
            (_, Token::Mul) if !starts_item => Some("* 1|int *"),
            _ => None,
        };
        if let Some(replacement) = replacement {
            output.extend([&source[copied..span.start_offset as usize], replacement]);
            copied = span.end_offset as usize;
        }
        match (&previous, &token) {
            (_, Token::BlockStart | Token::VariableStart) => operators = 0,
            (Token::BlockStart, Token::Ident("elif")) => elifs += 1,
            _ => operators += usize::from(!starts_item && is_operator(&token)),
        }
        if operators > MAX_OPERATORS {
            return Err(invalid(format!(
                "a tag on line {} has over {MAX_OPERATORS} operators",
                span.start_line
            )));
        }
        if elifs > MAX_ELIFS {
            return Err(invalid(format!("it has over {MAX_ELIFS} elif tags")));
        }
        previous = token;
    }
    Ok(Rewritten { source: output + &source[copied..], elifs })
}

fn is_operator(token: &Token) -> bool {
    use Token::*;
    matches!(token, Plus | Minus | Mul | Div | FloorDiv | Pow | Mod | Tilde | Pipe)
        || matches!(token, Dot | ParenOpen | BracketOpen | Eq | Ne | Gt | Gte | Lt | Lte)
        || matches!(token, Ident("and" | "or" | "not" | "if" | "in" | "is"))
}
