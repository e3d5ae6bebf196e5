//! A read-only report on this host, for people.

use crate::link::LinkKind;
use crate::pool::Pool;
use crate::registration::GpuPath;
use crate::transport::Transport;

/// One line of [`Transport::diagnose`]. The wording is for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about, such as `memlock` or `mlx5_0 port 1`.
    pub subject: String,
    /// What was found.
    pub detail: String,
    /// What to do about it, if it is a problem.
    pub remedy: Option<String>,
}

impl Finding {
    pub(crate) fn fine(subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { subject: subject.into(), detail: detail.into(), remedy: None }
    }

    pub(crate) fn problem(
        subject: impl Into<String>,
        detail: impl Into<String>,
        remedy: &str,
    ) -> Self {
        Self { remedy: Some(remedy.into()), ..Self::fine(subject, detail) }
    }

    /// From a message in the form that our errors have: the cause, a semicolon and the remedy.
    fn from_message(subject: String, message: &str) -> Self {
        match message.rsplit_once("; ") {
            Some((cause, remedy)) => Self::problem(subject, cause, remedy),
            None => Self::fine(subject, message),
        }
    }
}

impl Transport {
    /// Reports on each link, the limit on locked memory and every RDMA port. For each of `pools`
    /// that is on a GPU, it also says how that reaches the network, and by which NICs.
    pub fn diagnose(&self, pools: &[Pool]) -> Vec<Finding> {
        let link = |link| match self.describe(link) {
            Ok(how) => Finding::fine(format!("{link} link"), how),
            Err(why) => Finding::from_message(format!("{link} link"), &why.to_string()),
        };
        let mut findings = [LinkKind::Local, LinkKind::Rdma, LinkKind::Tcp].map(link).to_vec();
        findings.extend(crate::rdma::report(self.0.rdma.as_ref().ok()));
        findings.extend(pools.iter().filter_map(|pool| self.diagnose_gpu(pool)));
        findings
    }

    fn diagnose_gpu(&self, pool: &Pool) -> Option<Finding> {
        let gpu = pool.regions().iter().find_map(|region| region.device())?;
        let subject = format!("GPU {} at {}", gpu.ordinal(), gpu.pci_address());
        let nearest = self.0.rdma.as_ref().map_or(String::new(), |fabric| {
            let rails = fabric.nearest(gpu.pci_address()).into_iter();
            let names: Vec<_> = rails.map(|rail| fabric.rail_name(rail)).collect();
            format!("nearest to {}; ", names.join(", "))
        });
        Some(match pool.gpu_path()? {
            (GpuPath::Staged, why) => {
                let finding = Finding::from_message(subject, why);
                let detail = format!("{nearest}staged through host memory: {}", finding.detail);
                Finding { detail, ..finding }
            }
            (GpuPath::DmaBuf, _) => {
                Finding::fine(subject, format!("{nearest}GPUDirect by dma-buf"))
            }
            (_, why) => {
                Finding::fine(subject, format!("{nearest}GPUDirect by nvidia-peermem: {why}"))
            }
        })
    }
}
