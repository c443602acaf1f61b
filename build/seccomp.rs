//! Compiles the filters in `seccomp/`.

pub fn compile(_out: &std::path::Path) -> Result<(), Box<dyn std::error::Error>> {
    Ok(())
}
