//! Translates an Ollama template, which is in Go's template language, to Jinja. So it runs within the same limits
//! as any other, and a message cannot forge control tokens in it either.

use std::fmt::Write;

use crate::reply::json::quote;

/// Gives a conversation the shape that Ollama's templates know, around a macro `turn`.
const FRAME: &str = include_str!("go.jinja");
/// This bounds blocks, and parentheses too.
const MAX_DEPTH: usize = 32;
/// Each part of an expression copies the text of those inside it.
const MAX_EXPRESSION_BYTES: usize = 1 << 14;
const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// The error is what could not be translated.
type Result<T> = std::result::Result<T, String>;

#[derive(Debug, Clone, PartialEq)]
enum Token<'a> {
    /// A keyword, a function, a number, or a variable or the dot with any fields after it.
    Word(&'a str),
    /// Fields after a closing parenthesis.
    Fields(&'a str),
    Text(String),
    /// `(`, `)`, `|`, `,`, `:=` or `=`.
    Mark(&'a str),
}

enum Node<'a> {
    Text(&'a str),
    Action(Vec<Token<'a>>),
}

pub(super) struct Translation {
    pub jinja: String,
    pub shows_tools: bool,
    pub switches_reasoning: bool,
}

pub(super) fn translate(source: &str) -> Result<Translation> {
    let mut nodes = nodes(source)?;
    let uses = |nodes: &[Node], field: &str| nodes.iter().any(|node| node.uses(field));
    let (shows_tools, switches_reasoning) = (uses(&nodes, "Tools"), uses(&nodes, "Think"));
    // A template without `.Messages` writes one exchange, and the last exchange stops where its reply would be.
    let by_exchange = !uses(&nodes, "Messages");
    if by_exchange && !uses(&nodes, "Response") {
        nodes.push(Node::Action(vec![Token::Word(".Response")]));
    }
    let reasons = uses(&nodes, "Thinking");
    let mut writer = Writer { by_exchange, ..Writer::default() };
    nodes.into_iter().try_for_each(|node| writer.node(node))?;
    if !writer.blocks.is_empty() {
        return Err("a block without its end".into());
    }
    let jinja = format!(
        "{{% set by_exchange = {by_exchange} %}}{{% set reasons = {reasons} %}}\
         {{% macro turn(root, is_last) %}}{{% set v = namespace() %}}{}{{% endmacro %}}{FRAME}",
        writer.output
    );
    Ok(Translation { jinja, shows_tools, switches_reasoning })
}

impl Node<'_> {
    fn uses(&self, field: &str) -> bool {
        let names = |token: &Token| matches!(token, Token::Word(word) if word.split('.').skip(1).any(|name| name == field));
        matches!(self, Self::Action(tokens) if tokens.iter().any(names))
    }
}

fn nodes(mut rest: &str) -> Result<Vec<Node<'_>>> {
    let mut nodes = Vec::new();
    while let Some((text, action)) = rest.split_once("{{") {
        let trimmed = action.strip_prefix('-').filter(|action| action.starts_with(SPACE));
        nodes.push(Node::Text(if trimmed.is_some() { text.trim_end_matches(SPACE) } else { text }));
        rest = trimmed.unwrap_or(action);
        let mut tokens = Vec::new();
        loop {
            let start = rest.trim_start_matches(SPACE);
            if let Some(after) = start.strip_prefix("}}") {
                rest = after;
                break;
            } else if let Some(after) = start.strip_prefix("-}}") {
                rest = after.trim_start_matches(SPACE);
                break;
            } else if let Some(comment) = start.strip_prefix("/*") {
                rest = comment.split_once("*/").ok_or("a comment without its end")?.1;
                continue;
            }
            let follows_group = start.len() == rest.len() && tokens.last() == Some(&Token::Mark(")"));
            let (token, len) = token(start, follows_group)?;
            tokens.push(token);
            rest = &start[len..];
        }
        nodes.extend((!tokens.is_empty()).then_some(Node::Action(tokens)));
    }
    nodes.push(Node::Text(rest));
    Ok(nodes)
}

/// The token that `text` starts with, and its length.
fn token(text: &str, follows_group: bool) -> Result<(Token<'_>, usize)> {
    if let Some(mark) = ["(", ")", "|", ",", ":=", "="].into_iter().find(|mark| text.starts_with(mark)) {
        return Ok((Token::Mark(mark), mark.len()));
    }
    if let Some((raw, _)) = text.strip_prefix('`').and_then(|text| text.split_once('`')) {
        return Ok((Token::Text(raw.replace('\r', "")), raw.len() + 2));
    }
    // Go's usual escapes are JSON's.
    let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
    if text.starts_with('"')
        && let Some(Ok(string)) = strings.next()
    {
        return Ok((Token::Text(string), strings.byte_offset()));
    }
    let is_in_word =
        |(at, c): &(usize, char)| c.is_ascii_alphanumeric() || "_.$".contains(*c) || (*at, *c) == (0, '-');
    match text.char_indices().take_while(is_in_word).count() {
        0 if text.is_empty() => Err("an action without its }}".into()),
        0 => Err(format!("{:?}", String::from_iter(text.chars().take(20)))),
        len if follows_group && text.starts_with('.') => Ok((Token::Fields(&text[..len]), len)),
        len => Ok((Token::Word(&text[..len]), len)),
    }
}

/// An open `if`, `with` or `range`.
struct Block {
    /// The tags that close it.
    end: String,
    /// What the dot is inside it, if it changes.
    dot: Option<String>,
    /// How many variables were declared before it.
    outer_variables: usize,
}

#[derive(Default)]
struct Writer<'a> {
    output: String,
    blocks: Vec<Block>,
    /// Each variable in scope with its place. All are fields of one namespace, which a loop can assign to.
    variables: Vec<(&'a str, String)>,
    places: usize,
    by_exchange: bool,
    is_past_response: bool,
}

impl<'a> Writer<'a> {
    fn node(&mut self, node: Node<'a>) -> Result<()> {
        let is_response = self.by_exchange && node.uses("Response");
        match node {
            Node::Text("") => {}
            Node::Text(text) => self.print(&quote(text)),
            Node::Action(tokens) => self.action(tokens)?,
        }
        self.is_past_response |= is_response;
        if self.blocks.len() > MAX_DEPTH {
            return Err(format!("blocks nested over {MAX_DEPTH} deep"));
        }
        Ok(())
    }

    fn print(&mut self, value: &str) {
        let condition = if self.is_past_response { " if not is_last" } else { "" };
        let _ = write!(self.output, "{{{{ {value}{condition} }}}}");
    }

    fn tag(&mut self, tag: &str) {
        let _ = write!(self.output, "{{% {tag} %}}");
    }

    fn action(&mut self, mut tokens: Vec<Token<'a>>) -> Result<()> {
        match tokens[..] {
            [Token::Word("end")] => {
                let block = self.blocks.pop().ok_or("an end without its block")?;
                self.variables.truncate(block.outer_variables);
                self.output.push_str(&block.end);
            }
            [Token::Word("else"), ..] => {
                self.blocks.last_mut().ok_or("an else without its block")?.dot = None;
                self.tag("else");
                // `else if` is a block inside the `else`, and one `end` closes both.
                if let [_, Token::Word(keyword @ ("if" | "with")), ..] = tokens[..] {
                    let inner = self.open(keyword, tokens.split_off(2))?;
                    if let Some(block) = self.blocks.last_mut() {
                        (block.end, block.dot) = (inner.end + &block.end, inner.dot);
                    }
                } else if tokens.len() > 1 {
                    return Err("words after an else".into());
                }
            }
            [Token::Word(keyword @ ("if" | "with" | "range")), ..] => {
                let block = self.open(keyword, tokens.split_off(1))?;
                self.blocks.push(block);
            }
            [Token::Word(keyword @ ("break" | "continue"))] => self.tag(keyword),
            _ => {
                if let (None, value) = self.assignment(tokens)? {
                    self.print(&format!("show({value})"));
                }
            }
        }
        Ok(())
    }

    fn open(&mut self, keyword: &str, mut tokens: Vec<Token<'a>>) -> Result<Block> {
        let outer_variables = self.variables.len();
        if keyword != "range" {
            let (_, value) = self.assignment(tokens)?;
            let place = self.keep(&value);
            self.tag(&format!("if {place}"));
            let dot = (keyword == "with").then_some(place);
            return Ok(Block { end: "{% endif %}".into(), dot, outer_variables });
        }
        let (names, declared) = match tokens[..] {
            [Token::Word(key), Token::Mark(","), Token::Word(item), Token::Mark(":="), ..] => {
                ([Some(key), Some(item)], 4)
            }
            [Token::Word(item), Token::Mark(":="), ..] => ([None, Some(item)], 2),
            _ => ([None, None], 0),
        };
        let all = self.expression(tokens.split_off(declared))?;
        let all = self.keep(&format!("{all} or []"));
        self.tag(&format!("for entry in ({all}|sort(case_sensitive=true) if {all} is mapping else {all})"));
        let key = self.keep(&format!("entry if {all} is mapping else loop.index0"));
        let item = self.keep(&format!("{all}[entry] if {all} is mapping else entry"));
        for (name, place) in names.into_iter().zip([key, item.clone()]) {
            self.variables.extend(name.map(|name| (name, place)));
        }
        Ok(Block { end: "{% endfor %}".into(), dot: Some(item), outer_variables })
    }

    /// The variable that an action declares or sets, if any, and the action's value.
    fn assignment(&mut self, mut tokens: Vec<Token<'a>>) -> Result<(Option<&'a str>, String)> {
        let [Token::Word(name), Token::Mark(mark @ (":=" | "=")), ..] = tokens[..] else {
            return Ok((None, self.expression(tokens)?));
        };
        let value = self.expression(tokens.split_off(2))?;
        if mark == ":=" {
            let place = self.keep(&value);
            self.variables.push((name, place));
        } else {
            self.tag(&format!("set {} = {value}", self.variable(name)?));
        }
        Ok((Some(name), self.variable(name)?))
    }

    /// Stores a value in a new place.
    fn keep(&mut self, value: &str) -> String {
        self.places += 1;
        let place = format!("v.p{}", self.places);
        self.tag(&format!("set {place} = {value}"));
        place
    }

    fn variable(&self, name: &str) -> Result<String> {
        let place = match name {
            "" => self.blocks.iter().rev().find_map(|block| block.dot.as_deref()).or(Some("root")),
            "$" => Some("root"),
            _ => self.variables.iter().rev().find(|(known, _)| *known == name).map(|(_, place)| &**place),
        };
        place.map(str::to_owned).ok_or_else(|| format!("the undeclared variable {name}"))
    }

    fn expression(&self, tokens: Vec<Token>) -> Result<String> {
        let mut rest = &tokens[..];
        let value = self.pipeline(&mut rest, 0)?;
        if rest.is_empty() { Ok(value) } else { Err("a ) without its (".into()) }
    }

    /// Each command's value is the last argument of the next.
    fn pipeline(&self, tokens: &mut &[Token], depth: usize) -> Result<String> {
        use Token::{Mark, Word};
        // Templates find the last message so. Slicing for each one would take the square of their number.
        if let [Word("len"), Mark("("), Word("slice"), Word(list), Word(start), Mark(")"), ref rest @ ..] =
            **tokens
            && matches!(rest, [] | [Mark(")"), ..])
        {
            *tokens = rest;
            return Ok(format!("({}|length - {})", self.word(list)?, self.word(start)?));
        }
        let mut piped = None;
        loop {
            let function = take_if(tokens, |token| matches!(token, Word(word) if is_function(word)));
            let mut arguments = Vec::new();
            while let Some(token) = take_if(tokens, |token| !matches!(token, Mark(")" | "|"))) {
                arguments.push(self.operand(token, tokens, depth)?);
            }
            arguments.extend(piped.take());
            let value = match (function, &arguments[..]) {
                (Some(Word(name)), _) => call(name, &arguments)?,
                (_, [value]) => value.clone(),
                _ => return Err("a call of a method".into()),
            };
            if value.len() > MAX_EXPRESSION_BYTES {
                return Err("so long an action".into());
            }
            if take_if(tokens, |token| *token == Mark("|")).is_none() {
                return Ok(value);
            }
            piped = Some(value);
        }
    }

    fn operand(&self, token: &Token, tokens: &mut &[Token], depth: usize) -> Result<String> {
        match token {
            Token::Text(text) => Ok(quote(text)),
            Token::Word(word) => self.word(word),
            Token::Mark("(") if depth < MAX_DEPTH => {
                let value = self.pipeline(tokens, depth + 1)?;
                take_if(tokens, |token| *token == Token::Mark(")")).ok_or("a ( without its )")?;
                match take_if(tokens, |token| matches!(token, Token::Fields(_))) {
                    Some(Token::Fields(path)) => fields(value, path),
                    _ => Ok(value),
                }
            }
            Token::Mark(text) | Token::Fields(text) => Err(format!("{text} in such a place")),
        }
    }

    fn word(&self, word: &str) -> Result<String> {
        match word {
            "nil" => Ok("none".into()),
            "true" | "false" => Ok(word.into()),
            _ if is_function(word) => call(word, &[]),
            _ if word.starts_with(['.', '$']) => {
                let (name, path) = word.split_once('.').unwrap_or((word, ""));
                fields(self.variable(name)?, path)
            }
            _ => word.parse::<i64>().map(|number| format!("({number})")).or(Err(word.into())),
        }
    }
}

fn take_if<'a, 'b>(tokens: &mut &'a [Token<'b>], test: impl Fn(&Token) -> bool) -> Option<&'a Token<'b>> {
    if test(tokens.first()?) { tokens.split_off_first() } else { None }
}

fn is_function(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic()) && !["nil", "true", "false"].contains(&word)
}

/// Go's fields are the keys of Ollama's JSON, capitalised.
fn fields(mut value: String, path: &str) -> Result<String> {
    const KNOWN: &str = "System Prompt Response Suffix Messages Tools Think IsThinkSet ThinkLevel Role Content Thinking \
                         ToolCalls ToolName ToolCallID ID Function Name Arguments Description Parameters Type \
                         Properties Required Enum Items";
    for field in path.split('.').filter(|field| !field.is_empty()) {
        if !KNOWN.split(' ').any(|known| known == field) {
            return Err(format!("the field .{field}"));
        }
        if value.len() > MAX_EXPRESSION_BYTES {
            return Err("so long an action".into());
        }
        value = format!("({value} or {{}})[\"{}\"]", field.to_lowercase());
    }
    // A filter or a method would pay for measuring the whole conversation each time.
    Ok(if path.is_empty() { value } else { format!("({value} if {value} is defined else \"\")") })
}

fn call(function: &str, arguments: &[String]) -> Result<String> {
    let value = match (function, arguments) {
        ("ne", [left, right]) => format!("{left} != {right}"),
        ("lt", [left, right]) => format!("{left} < {right}"),
        ("le", [left, right]) => format!("{left} <= {right}"),
        ("gt", [left, right]) => format!("{left} > {right}"),
        ("ge", [left, right]) => format!("{left} >= {right}"),
        ("eq", [left, others @ ..]) if !others.is_empty() => format!("{left} in [{}]", others.join(", ")),
        ("and" | "or", [_, ..]) => arguments.join(&format!(" {function} ")),
        ("not", [value]) => format!("not {value}"),
        ("len", [value]) => format!("{value}|length"),
        ("index", [value, keys @ ..]) => {
            keys.iter().fold(value.clone(), |value, key| format!("{value}[{key}]"))
        }
        ("slice", [value, start]) => format!("{value}[{start}:]"),
        ("slice", [value, start, end]) => format!("{value}[{start}:{end}]"),
        ("json", [value]) => format!("json({value})"),
        ("currentDate", [] | [_]) => "strftime_now(\"%Y-%m-%d\")".into(),
        _ => return Err(format!("{function} with {} arguments", arguments.len())),
    };
    Ok(format!("({value})"))
}
