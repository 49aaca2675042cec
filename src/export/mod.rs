//! Files that other tools and later runs read.
