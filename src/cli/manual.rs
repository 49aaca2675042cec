//! `dstop completions` and `dstop man`, both made from the command line's own definition.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use super::print;
use crate::failure::Failure;

pub fn completions(shell: Shell, mut command: Command) -> Result<(), Failure> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    print(&String::from_utf8_lossy(&script))
}

/// One page, with a section for every command and verb.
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
        let title = command.get_bin_name().unwrap_or(command.get_name());
        let help = command.clone().help_template("{about}\n\n{usage}\n\n{all-args}").render_help();
        writeln!(page, ".SS {title}\n.nf")?;
        for line in help.to_string().lines() {
            writeln!(page, "\\&{}", line.replace('\\', "\\e").replace('-', "\\-"))?;
        }
        writeln!(page, ".fi")?;
        write_commands(command, page)?;
    }
    Ok(())
}
