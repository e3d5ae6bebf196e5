//! The side that does not abort, in a child process: both ends of the conversation with it.

use anyhow::{Context, Result, bail};

use super::party::{Damage, Party, Scope};
use super::round::{Settlement, Verdict};
use super::{Flags, Side, TRANSFER_TIMEOUT};
use crate::child::{Child, hear_parent};
use crate::report::{ChosenLink, print_line};

pub(super) struct Peer {
    pub child: Child,
    /// The address of whichever side sends.
    pub sender: String,
}

impl Peer {
    pub fn spawn(sender: &str) -> Result<Self> {
        let mut child = Child::spawn()?;
        child.say(sender)?;
        Ok(Self { sender: child.hear()?, child })
    }

    /// Replaces the killed process with a new one, on the same address.
    pub fn restart(&mut self) -> Result<()> {
        self.child.reap()?;
        *self = Self::spawn(&self.sender)?;
        Ok(())
    }

    pub fn start(&mut self, round: u64, scope: Scope) -> Result<()> {
        let scope = if scope == Scope::Pool { "pool" } else { "probe" };
        self.child.say(&format!("{scope} {round}"))?;
        self.child.expect("started")
    }

    pub fn settle(&mut self) -> Result<Settlement> {
        let verdict = |mark| match mark {
            '+' => Verdict::Succeeded,
            '!' => Verdict::WrongBytes,
            _ => Verdict::Failed,
        };
        let verdicts = self.child.hear()?.chars().map(verdict).collect();
        let first_failure = Some(self.child.hear()?).filter(|failure| !failure.is_empty());
        Ok(Settlement { verdicts, first_failure, ..Settlement::default() })
    }

    pub fn begin_audit(&mut self) -> Result<()> {
        self.child.say("audit")
    }

    pub fn finish_audit(&mut self) -> Result<Damage> {
        let mut count = || self.child.hear()?.parse().context("the child's count is no number");
        Ok(Damage { leaked_blocks: count()?, late_bytes: count()? })
    }

    pub fn link(&mut self) -> Result<ChosenLink> {
        self.child.say("link")?;
        Ok(ChosenLink { name: self.child.hear()?, reason: self.child.hear()? })
    }
}

pub fn obey_parent(flags: &Flags) -> Result<()> {
    let side = if flags.side == Side::Sender { Side::Receiver } else { Side::Sender };
    let mut party = Party::new(flags, side, &hear_parent()?)?;
    print_line(&party.sender)?;
    loop {
        let line = hear_parent()?;
        let answer = match line.split_once(' ').unwrap_or((&line, "")) {
            ("pool", round) => take_part(&mut party, round.parse()?, Scope::Pool)?,
            ("probe", round) => take_part(&mut party, round.parse()?, Scope::Probe)?,
            ("audit", _) => {
                let Damage { leaked_blocks, late_bytes } = party.audit()?;
                format!("{leaked_blocks}\n{late_bytes}")
            }
            ("link", _) => party.link().map(|link| format!("{}\n{}", link.name, link.reason))?,
            _ => bail!("the parent process said {line:?}"),
        };
        print_line(&answer)?;
    }
}

fn take_part(party: &mut Party, number: u64, scope: Scope) -> Result<String> {
    let mut round = party.start(number, scope, None)?;
    round.reuse_all_on_release();
    print_line("started")?;
    let Settlement { verdicts, first_failure, .. } = party.settle(round, TRANSFER_TIMEOUT)?;
    let mark = |verdict| match verdict {
        Verdict::Succeeded => '+',
        Verdict::WrongBytes => '!',
        Verdict::Failed => '-',
    };
    let marks: String = verdicts.into_iter().map(mark).collect();
    Ok(format!("{marks}\n{}", first_failure.unwrap_or_default()))
}
