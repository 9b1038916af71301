//! The lane policies that an administrator stores on a node.
//!
//! Each is a text file that begins, after any comments, with `# outrigger NAME version 1`. The
//! rest is a port list for `multi-qp` and a port file for `nslb`.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use outrigger_core::config::{Diagnostic, PortFile, PortList, Quoted, decode, split_lines};
use tempfile::NamedTempFile;

use super::file::{self, MAX_TEXT_BYTES, config_error, located};
use super::lanes::{log_warnings, port_file_path};
use super::variables::Variables;
use crate::{Context, ErrorKind, Result};

const VERSION: &str = "1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredPolicy {
    /// The node-wide port list.
    MultiQp,
    /// The load balancer's plan.
    Nslb,
}

impl StoredPolicy {
    /// Its name in commands and in its file.
    pub fn name(self) -> &'static str {
        match self {
            Self::MultiQp => "multi-qp",
            Self::Nslb => "nslb",
        }
    }

    /// The start of the line that gives the file's version.
    fn header(self) -> String {
        format!("# outrigger {} version ", self.name())
    }
}

/// The directory that holds the policies.
#[derive(Clone, Debug)]
pub struct PolicyStore {
    directory: PathBuf,
}

impl PolicyStore {
    /// The store in `OUTRIGGER_ETC`, or else in `/etc/outrigger`.
    pub fn from_env() -> Result<Self> {
        Self::read(Variables::PROCESS)
    }

    /// The store in `directory`, which need not exist.
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into() }
    }

    pub(super) fn read(variables: Variables<'_>) -> Result<Self> {
        Ok(Self::at(variables.path("OUTRIGGER_ETC")?.unwrap_or_else(|| "/etc/outrigger".into())))
    }

    pub fn path(&self, policy: StoredPolicy) -> PathBuf {
        self.directory.join(format!("{}.conf", policy.name()))
    }

    /// The node-wide port list, if one is set.
    pub fn multi_qp(&self) -> Result<Option<PortList>> {
        self.load(StoredPolicy::MultiQp, |text, _| PortList::parse(text))
    }

    /// The load balancer's plan, if one is set. Its lines keep the numbers that they had in the
    /// file that was installed.
    pub fn nslb(&self) -> Result<Option<PortFile>> {
        self.load(StoredPolicy::Nslb, |text, above| {
            Ok(PortFile::parse(text)?.without_leading_lines(above))
        })
    }

    /// The text of the load balancer's plan as it was installed, if one is set and is valid.
    pub fn nslb_text(&self) -> Result<Option<String>> {
        self.load(StoredPolicy::Nslb, |text, above| {
            PortFile::parse(text).map(|_| lines_after(above, text))
        })
    }

    /// Stores the node-wide port list, written `port,...`.
    pub fn set_multi_qp(&self, ports: &str) -> Result<PortList> {
        let list = PortList::parse(ports).map_err(|fault| config_error(fault.cause))?;
        list.warnings.iter().for_each(|warning| tracing::warn!("{}", warning.cause));
        self.store(StoredPolicy::MultiQp, &format!("{list}\n"))?;
        Ok(list)
    }

    /// Stores the port file at `path`, or in the directory `path`, as the load balancer's plan.
    pub fn set_nslb(&self, path: &Path) -> Result<PortFile> {
        let path = port_file_path(path);
        let (plan, text) =
            file::parse(&path, |text| Ok((PortFile::parse(text)?, lines_after(0, text))))?;
        log_warnings(&path, &plan.warnings);
        self.store(StoredPolicy::Nslb, &text)?;
        Ok(plan)
    }

    /// Removes `policy`, valid or not. Returns whether it was set.
    pub fn clear(&self, policy: StoredPolicy) -> Result<bool> {
        let path = self.path(policy);
        match fs::remove_file(&path).and_then(|()| File::open(&self.directory)?.sync_all()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            removed => removed
                .map(|()| true)
                .context(ErrorKind::Config, format_args!("cannot remove {}", path.display())),
        }
    }

    /// `parser` gets the text, and the number of the line that gives its version.
    fn load<T>(
        &self,
        policy: StoredPolicy,
        parser: impl FnOnce(&str, u32) -> Result<T, Diagnostic>,
    ) -> Result<Option<T>> {
        let path = self.path(policy);
        let bytes = match file::read(&path, MAX_TEXT_BYTES) {
            Err(_) if matches!(path.try_exists(), Ok(false)) => return Ok(None),
            bytes => bytes?,
        };
        let (text, header) = (decode(&bytes), policy.header());
        let lines = split_lines(&text).map(str::trim);
        let mut comments = lines.take_while(|it| it.is_empty() || it.starts_with('#')).zip(1..);
        let version = comments.find_map(|(it, line)| Some((it.strip_prefix(&header)?, line)));
        let (line, cause) = match version {
            Some((VERSION, line)) => {
                return parser(&text, line).map(Some).map_err(|fault| located(&path, &fault));
            }
            Some((other, line)) => {
                (line, format!("its format is version {}, not {VERSION}", Quoted(other)))
            }
            None if text.contains('\0') => {
                (1, "it has a NUL, as UTF-16 without a byte-order mark does".into())
            }
            None => (1, format!("it must begin `{header}{VERSION}`, after any comments")),
        };
        let (path, name) = (path.display(), policy.name());
        Err(config_error(format!(
            "{path}:{line}:1: {cause}; set or clear it with `outrigger admin {name}`"
        )))
    }

    fn store(&self, policy: StoredPolicy, body: &str) -> Result<()> {
        let path = self.path(policy);
        let content = format!("{}{VERSION}\n{body}", policy.header());
        let action = format!("cannot write {}", path.display());
        if content.len() as u64 > MAX_TEXT_BYTES {
            return Err(config_error(format!("{action}: it would exceed {MAX_TEXT_BYTES} bytes")));
        }
        self.replace(&path, content.as_bytes()).context(ErrorKind::Config, action)
    }

    /// Readers see the old file or the new one, even after a power cut. Every user's jobs read it,
    /// so the administrator's umask must not hide it.
    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        if !self.directory.exists() {
            DirBuilder::new().recursive(true).mode(0o755).create(&self.directory)?;
            fs::set_permissions(&self.directory, Permissions::from_mode(0o755))?;
        }
        let mut draft = NamedTempFile::new_in(&self.directory)?;
        draft.write_all(content)?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(&self.directory)?.sync_all()
    }
}

/// `text` without its first `count` lines, and with LF line ends.
fn lines_after(count: u32, text: &str) -> String {
    split_lines(text).skip(count as usize).flat_map(|line| [line, "\n"]).collect()
}
