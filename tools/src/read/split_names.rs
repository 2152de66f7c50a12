//! Conventional names of the splits and of their mask columns.

use bpb_wire::Split;

/// Returns the names of `split` and of its mask column.
pub fn get_split_names(split: Split) -> &'static [&'static str] {
    match split {
        Split::Train => &["trainmask", "train", "training", "istrain"],
        Split::Valid => {
            &["valmask", "validmask", "validationmask", "val", "valid", "validation", "dev"]
        }
        Split::Test => &["testmask", "test", "testing", "istest"],
    }
}
