//! Token ids as protobuf writes them, without a branch on each one's length, which text makes unpredictable.

const BLOCK: usize = 64;
/// Below this, a varint fits in the id's own four bytes.
const FITS_IN_PLACE: u32 = 1 << 28;

pub fn encode(ids: &[u32]) -> Vec<u8> {
    let mut out = Vec::with_capacity(3 * ids.len() + 32);
    for block in ids.chunks(BLOCK) {
        if block.iter().fold(0, |bits, id| bits | id) < FITS_IN_PLACE {
            encode_block(block, &mut out);
        } else {
            block.iter().for_each(|&id| prost::encoding::encode_varint(id.into(), &mut out));
        }
    }
    out
}

fn encode_block(ids: &[u32], out: &mut Vec<u8>) {
    let (mut words, mut lengths) = ([0; BLOCK], [0; BLOCK]);
    // This loop compiles to vector instructions.
    for ((&id, word), length) in ids.iter().zip(&mut words).zip(&mut lengths) {
        let [two, three, four] = [7, 14, 21].map(|bits| u32::from(id >> bits != 0));
        let groups = id & 0x7f | (id & 0x7f << 7) << 1 | (id & 0x7f << 14) << 2 | (id & 0x7f << 21) << 3;
        (*word, *length) = (groups | two << 7 | three << 15 | four << 23, 1 + two + three + four);
    }
    let (mut bytes, mut end) = ([0; 4 * BLOCK + 4], 0);
    for (word, length) in words.iter().zip(lengths).take(ids.len()) {
        bytes[end..end + 4].copy_from_slice(&u32::to_le_bytes(*word));
        end += length as usize;
    }
    out.extend_from_slice(&bytes[..end]);
}
