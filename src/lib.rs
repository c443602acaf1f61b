//! A Linux jail for coding agents and other untrusted commands.
