//! The command lines and options that the docs show must keep working.

use std::fs;
use std::path::Path;

use clap::CommandFactory;

use crate::Command;

fn page(name: impl AsRef<Path>) -> String {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    fs::read_to_string(root.join(name)).unwrap()
}

#[test]
fn the_docs_command_lines_parse() {
    let docs = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs")).unwrap();
    let pages = docs.map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let text = pages.map(page).collect::<String>() + &page("README.md");
    let text = text.replace("\\\n", " ");

    let shell_blocks = text.split("```sh\n").skip(1);
    let lines = shell_blocks.flat_map(|block| block.lines().take_while(|line| *line != "```"));
    let mut checked = 0;
    for line in lines {
        let words = line.split_whitespace().skip_while(|it| it.contains('='));
        let words: Vec<_> = words
            .take_while(|it| !it.starts_with(['#', '|', '>']))
            .collect();
        if words.first() == Some(&"te-overlap") {
            let parsed = Command::command().try_get_matches_from(words);
            parsed.unwrap_or_else(|error| panic!("{line}: {error}"));
            checked += 1;
        }
    }
    assert!(checked > 10, "only {checked} command lines were found");
}

#[test]
fn the_manuals_options_exist() {
    let command = Command::command();
    let options = command.get_subcommands().flat_map(|it| it.get_arguments());
    let known: Vec<_> = options.filter_map(|it| it.get_long()).collect();
    let manual = page("docs/cli.md");
    let documented = manual.split("`--").skip(1);
    for option in documented.filter_map(|it| it.split([' ', '`']).next()) {
        assert!(option == "help" || known.contains(&option), "--{option}");
    }
}
