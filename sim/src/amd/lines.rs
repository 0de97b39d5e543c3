//! A code object's DWARF line table, which says where in the source each instruction came from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gimli::{ColumnType, Dwarf, EndianSlice, LittleEndian, SectionId};
use object::{Object, ObjectSection};

use super::Elf;

/// By the address at which it starts: the `file:line:column` of each run of instructions, if that has one.
#[derive(Default)]
pub(super) struct LineTable(BTreeMap<u64, Option<String>>);

impl LineTable {
    /// A table that cannot be read counts as empty, since the code runs without it.
    pub fn of(elf: &Elf) -> Self {
        Self::read(elf).unwrap_or_default()
    }

    fn read(elf: &Elf) -> gimli::Result<Self> {
        let dwarf = Dwarf::load(|id: SectionId| {
            let bytes = elf.section_by_name(id.name()).and_then(|section| section.data().ok());
            gimli::Result::Ok(EndianSlice::new(bytes.unwrap_or_default(), LittleEndian))
        })?;
        let mut table = Self::default();
        let mut headers = dwarf.units();
        while let Some(header) = headers.next()? {
            let unit = dwarf.unit(header)?;
            let Some(mut rows) = unit.line_program.clone().map(|program| program.rows()) else { continue };
            while let Some((header, row)) = rows.next_row()? {
                let mut origin = None;
                if let (Some(file), Some(line), false) = (row.file(header), row.line(), row.end_sequence()) {
                    let mut path = PathBuf::new();
                    for part in file.directory(header).into_iter().chain([file.path_name()]) {
                        path.push(&*dwarf.attr_string(&unit, part)?.to_string_lossy());
                    }
                    let column = if let ColumnType::Column(column) = row.column() { column.get() } else { 0 };
                    origin = Some(format!("{}:{line}:{column}", path.display()));
                }
                table.0.insert(row.address(), origin);
            }
        }
        Ok(table)
    }

    pub fn origin(&self, address: u64) -> Option<&str> {
        self.0.range(..=address).next_back()?.1.as_deref()
    }
}
