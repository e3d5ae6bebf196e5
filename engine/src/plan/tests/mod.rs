mod cases;
mod reference;
mod workers;

use std::sync::Arc;

use crate::layout::{Geometry, Layout};

fn geometry(layout: &Layout) -> Arc<Geometry> {
    Arc::new(layout.validate(&layout.region_bytes().unwrap()).unwrap())
}
