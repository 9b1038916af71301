mod dpu_list;
mod port_file;

use std::format;
use std::string::{String, ToString};
use std::vec::Vec;

use super::*;

/// The ways in which people save `clean`, none of which moves a line.
fn as_people_save(clean: &str) -> Vec<Vec<u8>> {
    let crlf = clean.replace('\n', "\r\n");
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    let gbk_comment = |line: &str| [line.as_bytes(), b" # \xb6\xcb\xbf\xda\n"].concat();
    std::vec![
        crlf.clone().into(),
        clean.replace('\n', "\r").into(),
        clean.trim_end().into(),
        format!("\u{feff}{crlf}").into(),
        clean.replace('\n', "\n\u{feff}").into(),
        format!(" \t{}\n\n# end", clean.replace('\n', " \t# a=1,b 端口\n\u{a0}")).into(),
        clean.lines().flat_map(gbk_comment).collect(),
        utf16(&format!("\u{feff}{crlf}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{crlf}"), u16::to_be_bytes),
        utf16(&format!("\u{feff}{clean}"), u16::to_le_bytes),
    ]
}

#[track_caller]
fn assert_fault<T: core::fmt::Debug>(result: Result<T, Diagnostic>, start: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.starts_with(start), "{message:?} does not start with {start:?}");
}

#[test]
fn what_is_not_text_is_refused() {
    let decode = |bytes: &[u8]| DpuList::parse(&decode(bytes));
    assert_fault(decode(b"\xff\xfe\0\0a\0\0\0"), "1:1: a NUL character");
    assert_fault(
        decode(b"a\0 \0b\0"),
        "1:2: a NUL character: the file is UTF-16 without a byte-order",
    );
    assert!(decode(b"\0a\0 \0b").unwrap_err().to_string().ends_with("save it as UTF-8"));
    // PowerShell's `>>` appends UTF-16 to whatever is there.
    assert_fault(decode(b"a b\n# c\0\n\0"), "2:4: a NUL character");
}

#[test]
fn quoted_text_is_short_and_visible() {
    assert_eq!(Quoted("a\"b\x1b\u{200b}").to_string(), r#"`a"b\u{1b}\u{200b}`"#);
    assert_eq!(Quoted(&"é".repeat(999)).to_string(), format!("`{}...`", "é".repeat(64)));
}

#[test]
fn sizes_are_binary() {
    for (text, bytes) in
        [("0", 0), ("8b", 8), ("1K", 1024), (" 16 MiB\r", 16 << 20), ("5gb", 5 << 30), ("007", 7)]
    {
        assert_eq!(parse_size(text), Ok(bytes), "{text}");
    }
    for text in ["", "K", "-1", "+1", "1.5M", "1e3", "0x10", "1,024", "1 024", "1KK", "1T", "１"] {
        assert_eq!(parse_size(text), Err(SizeError::Malformed), "{text}");
    }
    for text in ["18446744073709551616", "17179869184G"] {
        assert_eq!(parse_size(text), Err(SizeError::TooLarge), "{text}");
    }
}
