//! Checks the book against the code. It is here because a published package has no book beside it.

use rdma_tokio::Config;
use std::process::Command;

const SETTINGS: &str = include_str!("../../book/src/settings.md");

/// The cells of the rows that start with code.
fn rows(page: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = page.lines().filter(|line| line.starts_with("| `"));
    rows.map(|row| row.split('|').skip(1).map(str::trim).collect())
}

fn code(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

#[test]
fn the_table_has_every_setting_and_says_which_have_no_default() {
    let described = format!("{:#?}", Config::default());
    let fields = described.lines().filter_map(|line| line.split_once(": "));
    let mut fields: Vec<_> = fields
        .map(|(name, value)| (name.trim(), value != "None,"))
        .collect();
    let mut listed = Vec::new();
    for row in rows(SETTINGS) {
        let name = row[0].trim_matches('`');
        assert_eq!(row[1], format!("`RDMA_TOKIO_{}`", name.to_uppercase()));
        listed.push((name, code(row[2]).count() == 1));
    }
    fields.sort_unstable();
    listed.sort_unstable();
    assert_eq!(listed, fields);
}

/// The test runs itself with all the defaults as variables, then the first valid values, then the
/// last.
#[test]
fn the_defaults_and_the_ends_of_the_ranges_are_the_codes() {
    const CHILD: &str = "RDMA_TEST_CHILD";
    if let Ok(values) = std::env::var(CHILD) {
        let config = Config::from_env().unwrap();
        assert_eq!(
            config == Config::default(),
            values == "default",
            "{config:?}"
        );
        return;
    }
    for values in ["default", "first", "last"] {
        let variables = rows(SETTINGS).filter_map(|row| {
            let value = match values {
                "default" => code(row[2]).next(),
                "first" => code(row[3]).next(),
                _ => code(row[3]).last(),
            };
            Some((row[1].trim_matches('`'), value?))
        });
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .envs(variables.chain([(CHILD, values)]))
            .output()
            .unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{values}: {report}");
    }
}
