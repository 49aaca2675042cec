//! docs/commands.md says what the binary does.

use std::collections::BTreeSet;

use crate::support::Sandbox;

const PAGE: &str = include_str!("../../docs/commands.md");

/// The words in the first column of the table under a heading.
fn documented(heading: &str, word: usize) -> BTreeSet<String> {
    let section = PAGE.split_once(heading).unwrap().1.split("\n#").next().unwrap();
    let cells = section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    cells.filter_map(|cell| Some(cell.split(' ').nth(word)?.into())).collect()
}

/// The names that `--help` lists under a heading.
fn offered(args: &[&str], heading: &str) -> BTreeSet<String> {
    let help = Sandbox::new().dstop(&[args, &["-h"]].concat()).ok();
    let section = help.split_once(heading).unwrap().1.split("\n\n").next().unwrap();
    let names = section.lines().filter_map(|line| line.split_whitespace().next());
    names.filter(|name| !["help", "-h,", "-V,"].contains(name)).map(String::from).collect()
}

#[test]
fn the_tables_list_every_command_flag_and_verb() {
    let mut commands = documented("# Commands", 1);
    commands.remove("train.toml");
    assert_eq!(commands, offered(&[], "Commands:"));
    assert_eq!(documented("## Flags of a run", 0), offered(&[], "Options:"));
    assert_eq!(documented("## Verbs of", 0), offered(&["ctl"], "Verbs:"));
}

#[cfg(feature = "engine")]
#[test]
fn the_examples_work() {
    let sandbox = Sandbox::new();
    let mut demo = sandbox.start("demo", &["demo"]);
    let script = PAGE.split("```sh\n").find(|block| block.starts_with("dstop ctl")).unwrap();
    let script = format!("dstop() {{ \"$0\" \"$@\"; }}\n{}", script.split("```").next().unwrap());
    let mut shell = sandbox.program("bash");
    shell.args(["-ec", &script, crate::support::DSTOP]);
    assert!(crate::support::finish(shell).ok().contains(r#""tokens":["#));
    assert_eq!(demo.wait(), Some(0));
}

#[cfg(feature = "engine")]
#[test]
fn the_page_on_fine_tuning_gives_an_adapter_that_answers_as_it_says() {
    if crate::support::opted_out_of("hub") {
        return;
    }
    let (sandbox, page) = (Sandbox::new(), include_str!("../../docs/fine-tuning.md"));
    let blocks = |language: &str| -> String {
        let fenced = page.split("```").skip(1).step_by(2);
        fenced.filter_map(|block| block.strip_prefix(language)).collect()
    };
    // Threads that wait for each other crawl while other tests take the cores.
    sandbox.write("tune.toml", blocks("toml").replace("[train]", "[train]\nthreads = 1"));
    sandbox.write("answer.py", blocks("python"));
    let script = format!("dstop() {{ \"$0\" \"$@\"; }}\n{}\n\"$1\" answer.py", blocks("sh"));
    let mut shell = sandbox.program("bash");
    shell.args(["-ec", &script, crate::support::DSTOP]).arg(crate::support::python());
    shell.env("OMP_NUM_THREADS", "1");
    let said = crate::support::finish(shell).ok();
    assert_eq!(said.lines().last(), blocks("python").rsplit("# ").next().map(str::trim), "{said}");
}
