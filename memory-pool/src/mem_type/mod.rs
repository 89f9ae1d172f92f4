//! mem_type
