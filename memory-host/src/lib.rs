//! Heap, mapped and huge-page host memory.
