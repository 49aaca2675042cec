//! `dstop completions` and `dstop man`, both made from the command line's own definition.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use super::output::print;
use crate::error::Failure;

pub fn completions(shell: Shell, mut command: Command) -> Result<(), Failure> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    print(&String::from_utf8_lossy(&script))
}

/// Prints one manual page, with a section for every command and verb.
pub fn man(command: Command) -> Result<(), Failure> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let mut page = Vec::new();
    write_page(&command, &mut page).map_err(anyhow::Error::from)?;
    print(&String::from_utf8_lossy(&page))
}

fn write_page(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let man = Man::new(command.clone());
    man.render_title(page)?;
    man.render_name_section(page)?;
    man.render_synopsis_section(page)?;
    man.render_options_section(page)?;
    writeln!(page, ".SH COMMANDS")?;
    write_commands(command, page)?;
    man.render_extra_section(page)
}

fn write_commands(parent: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        let usage = command.clone().render_usage().to_string();
        let usage = usage.trim_start_matches("Usage: ").lines().next().unwrap_or_default();
        writeln!(page, ".SS\n{}", roff(usage))?;
        writeln!(page, "{}", roff(command.get_about().cloned().unwrap_or_default()))?;
        for argument in command.get_arguments().filter(|it| it.get_id() != "help") {
            if let Some(help) = argument.get_help().filter(|_| !argument.is_hide_set()) {
                writeln!(page, ".TP\n.B {}\n{}", roff(argument), roff(help))?;
            }
        }
        write_commands(command, page)?;
    }
    Ok(())
}

/// One line that roff reads as text.
fn roff(text: impl ToString) -> String {
    format!("\\&{}", text.to_string().replace('\\', "\\e").replace('-', "\\-").replace('\n', " "))
}
