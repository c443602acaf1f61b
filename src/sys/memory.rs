//! Gives back what only the launch needed.

use std::ffi::{c_int, c_void};

/// Frees the unused heap, and unmaps this program's code and constants. A launch touches most of
/// them once. What is needed again comes back from the page cache.
pub fn shed() {
    extern "C" fn unmap(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: The loader passes a valid description, with that many headers.
        let (base, headers) = unsafe {
            let object = &*object;
            (
                object.dlpi_addr,
                std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()),
            )
        };
        let page = rustix::param::page_size() as u64;
        for header in headers
            .iter()
            .filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0)
        {
            let start = (base + header.p_vaddr).next_multiple_of(page);
            let length =
                ((base + header.p_vaddr + header.p_filesz) / page * page).saturating_sub(start);
            // SAFETY: These whole pages have never been writable, so they are read back the same.
            unsafe { libc::madvise(start as *mut c_void, length as usize, libc::MADV_DONTNEED) };
        }
        // The program comes first. Libraries are shared with every other process.
        1
    }
    // SAFETY: Neither call has a precondition.
    unsafe {
        #[cfg(target_env = "gnu")]
        libc::malloc_trim(0);
        libc::dl_iterate_phdr(Some(unmap), std::ptr::null_mut());
    }
}
