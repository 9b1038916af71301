//! `--out`: the port file and the plan. Nothing that is there already is ever replaced.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use outrigger_core::config::PortList;
use outrigger_fabric::paths::{Conclusion, Finding};
use outrigger_fabric::settings::PORT_FILE_NAME;
use outrigger_fabric::{Context, Error, ErrorKind, Result};
use tempfile::NamedTempFile;

use super::table;
use crate::output::counted;

const PLAN_NAME: &str = "nslb.plan";

/// Makes `directory`, and fails if [`write`] would.
pub fn prepare(directory: &Path) -> Result<()> {
    let writable = fs::create_dir_all(directory).and_then(|()| draft(directory));
    writable.context(ErrorKind::Config, format_args!("--out {}", directory.display()))?;
    let mut paths = [PORT_FILE_NAME, PLAN_NAME].into_iter().map(|name| directory.join(name));
    let Some(taken) = paths.find(|path| path.symlink_metadata().is_ok()) else { return Ok(()) };
    let advice = format!("{} exists; move it away, or choose another --out", taken.display());
    Err(Error::new(ErrorKind::Config, advice))
}

/// Writes both files, and says what it wrote.
pub fn write(directory: &Path, findings: &[Finding]) -> Result<String> {
    let by_pair: BTreeMap<_, _> =
        findings.iter().map(|finding| ((finding.source, finding.destination), finding)).collect();
    // The port file has no comments, so that it asks the least of other programs that read it.
    let (mut port_file, mut plan) = (String::new(), String::new());
    for finding in by_pair.values() {
        let line = line(finding).unwrap_or_default();
        port_file += &line;
        plan += &format!("# {}\n{line}", table::headline(finding));
    }
    for (name, text) in [(PORT_FILE_NAME, &port_file), (PLAN_NAME, &plan)] {
        let path = directory.join(name);
        create(directory, &path, text)
            .context(ErrorKind::Config, format_args!("cannot write {}", path.display()))?;
    }
    Ok(format!(
        "wrote {PORT_FILE_NAME} and {PLAN_NAME} in {}, with ports for {} of {}",
        directory.display(),
        port_file.lines().count(),
        counted(by_pair.len(), "direction")
    ))
}

/// A direction whose ports do not choose among paths has no line, which would only overrule the
/// other sources of lanes.
fn line(finding: &Finding) -> Option<String> {
    let ports = finding.paths.iter().map(|path| path.port.to_string());
    let ports = ports.take(PortList::MAX_PORTS).collect::<Vec<_>>().join(",");
    (finding.conclusion == Conclusion::Paths)
        .then(|| format!("{},{}={ports}\n", finding.source, finding.destination))
}

fn draft(directory: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(directory)
}

/// The file appears whole or not at all.
fn create(directory: &Path, path: &Path, text: &str) -> io::Result<()> {
    let mut draft = draft(directory)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist_noclobber(path).map(drop).map_err(io::Error::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_appears_during_the_probe_is_kept() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(PORT_FILE_NAME);
        prepare(directory.path()).unwrap();
        fs::write(&path, "mine").unwrap();
        let error = write(directory.path(), &[]).unwrap_err().to_string();
        assert!(error.contains(PORT_FILE_NAME) && error.contains("exists"), "{error}");
        assert_eq!(fs::read_to_string(path).unwrap(), "mine");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
