//! Safe wrappers for what the kernel offers. All of the crate's `unsafe` is here.

pub mod dir;

/// Bytes from the kernel's generator.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    const { assert!(N <= 256, "longer reads can be cut short") };
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
