//! Templates that were made to take all time, memory or stack, and honest ones that the guards must leave alone.

use super::*;

const LARGE: &str = "it made a value of over";
const NESTED: &str = "a namespace or a loop inside another value";
const NO_FUEL: &str = "did not finish in 4";

fn render(source: &str) -> Result<String> {
    ChatTemplate::new("test", source)?.render(&user("a"), &tiny())
}

#[track_caller]
fn assert_refused<const N: usize>(cases: [(String, &str); N]) {
    for (source, part) in cases {
        let message = render(&source).map_or_else(|error| error.to_string(), |_| "no error".into());
        assert!(message.contains(part), "{source:.200}: {message:?} should mention {part:?}");
    }
}

/// Sets `n.x` to `first`, and then to `step` again and again.
fn grown(first: &str, step: &str) -> String {
    format!(
        "{{% set n = namespace(x={first}) %}}{{% for i in range(9999) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    )
}

/// Doubles `a` 60 times and prints it.
fn doubled(step: &str, end: &str) -> String {
    format!("{{% set a = 'x' * 999 %}}{}{{{{ a ~ '' }}}}{}", step.repeat(60), end.repeat(60))
}

#[test]
fn a_value_cannot_grow_without_end() {
    let fields = String::from_iter((0..99).map(|index| format!("{{% set n.x{index} = a %}}")));
    assert_refused([
        (grown("'x' * 999999", "n.x ~ n.x"), NO_FUEL),
        (grown("[1]", "[n.x]"), LARGE),
        (grown("[1]", "{'a': n.x}"), LARGE),
        (grown("[1]", "dict(a=n.x)"), LARGE),
        (grown("[1]", "n.x|batch(1)"), LARGE),
        (grown("['x' * 999]", "n.x + n.x"), LARGE),
        (doubled("{% set a = (a, a) %}", ""), LARGE),
        (doubled("{% with a = [a, a] %}", "{% endwith %}"), LARGE),
        (doubled("{% for a in [[a, a]] %}", "{% endfor %}"), LARGE),
        ("{% macro m(a) %}{{ m([a, a]) }}{% endmacro %}{{ m('x' * 999) }}".into(), LARGE),
        (format!("{{% set a = 'x' * 999999 %}}{{{{ [{}] ~ '' }}}}", "a, ".repeat(9999)), LARGE),
        (format!("{{% set a = 'x' * 999999 %}}{{% set n = namespace() %}}{fields}{{{{ n ~ '' }}}}"), LARGE),
        ("{{ ([[1] * 99999] * 99999) ~ '' }}".into(), LARGE),
        ("{{ [[1] * 99999] * 99999 == [[1] * 99999] * 99999 }}".into(), LARGE),
        ("{{ raise_exception([['x' * 999] * 9999] * 9999) }}".into(), LARGE),
    ]);
}

#[test]
fn what_can_change_cannot_hide_in_another_value() {
    assert_refused([
        (grown("1", "n"), NESTED),
        (grown("1", "[n]"), NESTED),
        (grown("1", "loop"), NESTED),
        (grown("1", "dict(a=n)"), NESTED),
        ("{{ namespace(a=namespace()) }}".into(), NESTED),
    ]);
}

#[test]
fn a_filter_pays_before_it_runs() {
    let printed = |expression: &str| (format!("{{{{ {expression} }}}}"), NO_FUEL);
    assert_refused([
        printed("('\n' * 999999)|indent(255, blank=true)"),
        printed("('x' * 99999).join(range(99999))"),
        printed("range(99999)|join('x' * 99999)"),
        printed("('x' * 9999999).rsplit('x')|length"),
        printed("('x' * 9999999)|split('x')|length"),
        printed("('x' * 999999).strip('y' * 999999 ~ 'x')"),
        printed("('x' * 99999).replace('x', 'y' * 99999)"),
        printed("'{:99999999999}'.format(1)"),
        printed("'%99999999999d'|format(1)"),
        printed("('{0}' * 99999).format('x' * 99999)"),
        printed("[[1]]|map('batch', 99999999999, 0)"),
        printed("([[1] * 999] * 999)|sum(start=[])"),
        printed("[1]|slice(99999999999)"),
        printed("range(99999)|select('in', range(99999))"),
        ("{{ range(9999)|tojson(separators=('x' * 99999, ':')) }}".into(), "more than 64 MiB"),
        ("{{ strftime_now('%255Y' * 9999) }}".into(), "may have 1024 bytes"),
    ]);
}

#[test]
fn the_source_has_its_limits() {
    let sum = |terms: usize| format!("\n{{{{ 0{} }}}}", " + 1".repeat(terms));
    let chain = |elifs: usize| {
        format!("{{% if false %}}{}{{% else %}}end{{% endif %}}", "{% elif a %}".repeat(elifs))
    };
    assert_eq!(render(&sum(1_000)).unwrap(), "\n1000");
    assert_eq!(render(&chain(10_000)).unwrap(), "end");
    assert_refused([
        (sum(1_001), "a tag on line 2 has over 1000 operators"),
        (chain(10_001), "over 10000 elif"),
        ("x".repeat(2 << 20), "longer than 1 MiB"),
    ]);
}

/// The texts are Jinja2's.
#[test]
fn the_guards_change_no_text() {
    for (source, expected) in [
        ("{{ 2 * 3 ** 2 }} {{ -2 * -3 }} {{ 7 // 2 * 2 }} {{ 2 * 7 // 4 }} {{ 1.5 * 2 }}", "18 6 6 3 3.0"),
        (
            "{{ 'ab' * 2 }} {{ 2 * 'ab' }} {{ [1] * 2 }} {{ 2 * '3'|int }} {{ true * 2 }}",
            "abab abab [1, 1] 6 2",
        ),
        ("{{ 'a,b,c'.split(*[',', 1]) }} {{ [2, 1]|sort(**{'reverse': true}) }}", "['a', 'b,c'] [2, 1]"),
        (
            "{% for a in [1, [2, [3]], 4] recursive %}{{ loop(a) if a is iterable else a }}{% endfor %}",
            "1234",
        ),
        (
            "{% for a in [1, [2, [3]], 4] recursive %}{% if a is iterable %}({{ loop(a) }}){% else %}{{ a }}\
             {% endif %}{% endfor %}",
            "1(2(3))4",
        ),
        (
            "{% macro m(a, b=2) %}{{ a }}{{ caller(b) }}{% endmacro %}{% call(c) m(1) %}{{ c }}{% endcall %}",
            "12",
        ),
        (
            "{% for a in range(9) if a % 2 %}{% if a < 2 %}{% continue %}{% elif 4 < a < 9 %}{% break %}{% endif %}\
             {{ a }}{% else %}none{% endfor %}",
            "3",
        ),
        (
            "{% macro m(n) %}{% set n.x = n.x + 1 %}{% endmacro %}{% set n = namespace(x=1) %}\
             {{ m(n) }}{{ m(n=n) }}{{ n.x }}",
            "3",
        ),
        ("{{ [1, 2, 3][1:] + [4] }}{{ 'x' and 0 or 'y' }}{% block b %}c{% endblock %}", "[2, 3, 4]yc"),
        ("{# * ' #}{% raw %}{{ 2 * 3 }}{% endraw %}{{ '2 * 3' }}", "{{ 2 * 3 }}2 * 3"),
        ("{% for a in 'ab' %}{% set outer = loop %}{{ outer.index }}{{ a }}{% endfor %}", "1a2b"),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn an_error_has_its_line() {
    assert_fails(render("{{ 1 * 2 }}\n{{ [1] }}\n{{ 1 + 'a' }}\n"), "template:3");
}
