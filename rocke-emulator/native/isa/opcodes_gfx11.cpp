// The opcode numbers of GFX11 and GFX12, from the RDNA3.5, RDNA4 and CDNA5 ISAs, with LLVM's names.
#include "base/fault.h"
#include "isa/opcodes.h"
#include "semantics/table.h"

namespace emu::gfx11 {
namespace {

constexpr std::string_view kSop2 = R"(
    s_add_u32@gfx11|s_add_co_u32 s_sub_u32@gfx11|s_sub_co_u32 s_add_i32@gfx11|s_add_co_i32
    s_sub_i32@gfx11|s_sub_co_i32 s_addc_u32@gfx11|s_add_co_ci_u32
    s_subb_u32@gfx11|s_sub_co_ci_u32 s_absdiff_i32 8:s_lshl_b32 s_lshl_b64 s_lshr_b32 s_lshr_b64
    s_ashr_i32 s_ashr_i64 s_lshl1_add_u32 s_lshl2_add_u32 s_lshl3_add_u32 s_lshl4_add_u32
    s_min_i32 s_min_u32 s_max_i32 s_max_u32 s_and_b32 s_and_b64 s_or_b32 s_or_b64 s_xor_b32
    s_xor_b64 s_nand_b32 s_nand_b64 s_nor_b32 s_nor_b64 s_xnor_b32 s_xnor_b64 s_and_not1_b32
    s_and_not1_b64 s_or_not1_b32 s_or_not1_b64 s_bfe_u32 s_bfe_i32 s_bfe_u64 s_bfe_i64 s_bfm_b32
    s_bfm_b64 s_mul_i32 s_mul_hi_u32 s_mul_hi_i32 48:s_cselect_b32 s_cselect_b64
    s_pack_ll_b32_b16 s_pack_lh_b32_b16 s_pack_hh_b32_b16 s_pack_hl_b32_b16 64:s_add_f32
    s_sub_f32 s_min_f32@gfx11|s_min_num_f32 s_max_f32@gfx11|s_max_num_f32 s_mul_f32 s_fmaak_f32
    s_fmamk_f32 s_fmac_f32 s_cvt_pk_rtz_f16_f32 s_add_f16 s_sub_f16 s_min_f16@gfx11|s_min_num_f16
    s_max_f16@gfx11|s_max_num_f16 s_mul_f16 s_fmac_f16 s_minimum_f32@gfx12 s_maximum_f32@gfx12
    s_minimum_f16@gfx12 s_maximum_f16@gfx12 s_add_nc_u64@gfx12 s_sub_nc_u64@gfx12 s_mul_u64@gfx12)";

constexpr std::string_view kSopk = R"(
    s_movk_i32 s_version s_cmovk_i32 s_cmpk_eq_i32@gfx11 s_cmpk_lg_i32@gfx11 s_cmpk_gt_i32@gfx11
    s_cmpk_ge_i32@gfx11 s_cmpk_lt_i32@gfx11 s_cmpk_le_i32@gfx11 s_cmpk_eq_u32@gfx11
    s_cmpk_lg_u32@gfx11 s_cmpk_gt_u32@gfx11 s_cmpk_ge_u32@gfx11 s_cmpk_lt_u32@gfx11
    s_cmpk_le_u32@gfx11 s_addk_i32@gfx11|s_addk_co_i32 s_mulk_i32 s_getreg_b32 s_setreg_b32
    s_setreg_imm32_b32 s_call_b64@rdna|s_call_i64 22:s_subvector_loop_begin@gfx11
    s_subvector_loop_end@gfx11 s_waitcnt_vscnt@gfx11 s_waitcnt_vmcnt@gfx11 s_waitcnt_expcnt@gfx11
    s_waitcnt_lgkmcnt@gfx11)";

constexpr std::string_view kSop1 = R"(
    s_mov_b32 s_mov_b64 s_cmov_b32 s_cmov_b64 s_brev_b32 s_brev_b64
    s_get_shader_cycles_u64@gfx1250 8:s_ctz_i32_b32 s_ctz_i32_b64 s_clz_i32_u32 s_clz_i32_u64
    s_cls_i32 s_cls_i32_i64 s_sext_i32_i8 s_sext_i32_i16 s_bitset0_b32 s_bitset0_b64
    s_bitset1_b32 s_bitset1_b64 s_bitreplicate_b64_b32 s_abs_i32 s_bcnt0_i32_b32 s_bcnt0_i32_b64
    s_bcnt1_i32_b32 s_bcnt1_i32_b64 s_quadmask_b32 s_quadmask_b64 s_wqm_b32 s_wqm_b64 s_not_b32
    s_not_b64 s_and_saveexec_b32 s_and_saveexec_b64 s_or_saveexec_b32 s_or_saveexec_b64
    s_xor_saveexec_b32 s_xor_saveexec_b64 s_nand_saveexec_b32 s_nand_saveexec_b64
    s_nor_saveexec_b32 s_nor_saveexec_b64 s_xnor_saveexec_b32 s_xnor_saveexec_b64
    s_and_not0_saveexec_b32 s_and_not0_saveexec_b64 s_or_not0_saveexec_b32 s_or_not0_saveexec_b64
    s_and_not1_saveexec_b32 s_and_not1_saveexec_b64 s_or_not1_saveexec_b32 s_or_not1_saveexec_b64
    s_and_not0_wrexec_b32 s_and_not0_wrexec_b64 s_and_not1_wrexec_b32 s_and_not1_wrexec_b64
    64:s_movrels_b32 s_movrels_b64 s_movreld_b32 s_movreld_b64 s_movrelsd_2_b32
    71:s_getpc_b64@rdna|s_get_pc_i64 s_setpc_b64@rdna|s_set_pc_i64
    s_swappc_b64@rdna|s_swap_pc_i64 s_rfe_b64@rdna|s_rfe_i64 s_add_pc_i64@gfx1250
    s_sendmsg_rtn_b32 s_sendmsg_rtn_b64 s_barrier_signal@gfx12 s_barrier_signal_isfirst@gfx12
    s_get_barrier_state@gfx12 s_barrier_init@gfx12 s_barrier_join@gfx12 s_alloc_vgpr@gfx12
    87:s_wakeup_barrier@gfx1250 s_sleep_var@gfx12 96:s_ceil_f32 s_floor_f32 s_trunc_f32
    s_rndne_f32 s_cvt_f32_i32 s_cvt_f32_u32 s_cvt_i32_f32 s_cvt_u32_f32 s_cvt_f16_f32
    s_cvt_f32_f16 s_cvt_hi_f32_f16 s_ceil_f16 s_floor_f16 s_trunc_f16 s_rndne_f16)";

constexpr std::string_view kSopc = R"(
    s_cmp_eq_i32 s_cmp_lg_i32 s_cmp_gt_i32 s_cmp_ge_i32 s_cmp_lt_i32 s_cmp_le_i32 s_cmp_eq_u32
    s_cmp_lg_u32 s_cmp_gt_u32 s_cmp_ge_u32 s_cmp_lt_u32 s_cmp_le_u32 s_bitcmp0_b32 s_bitcmp1_b32
    s_bitcmp0_b64 s_bitcmp1_b64 s_cmp_eq_u64 s_cmp_lg_u64 65:s_cmp_lt_f32 s_cmp_eq_f32
    s_cmp_le_f32 s_cmp_gt_f32 s_cmp_lg_f32 s_cmp_ge_f32 s_cmp_o_f32 s_cmp_u_f32 s_cmp_nge_f32
    s_cmp_nlg_f32 s_cmp_ngt_f32 s_cmp_nle_f32 s_cmp_neq_f32 s_cmp_nlt_f32 81:s_cmp_lt_f16
    s_cmp_eq_f16 s_cmp_le_f16 s_cmp_gt_f16 s_cmp_lg_f16 s_cmp_ge_f16 s_cmp_o_f16 s_cmp_u_f16
    s_cmp_nge_f16 s_cmp_nlg_f16 s_cmp_ngt_f16 s_cmp_nle_f16 s_cmp_neq_f16 s_cmp_nlt_f16)";

constexpr std::string_view kSopp = R"(
    s_nop s_setkill@rdna s_sethalt s_sleep
    s_set_inst_prefetch_distance@gfx11|s_monitor_sleep@gfx1250 s_clause s_set_vgpr_msb@gfx1250
    s_delay_alu s_waitcnt_depctr@gfx11|s_wait_alu s_waitcnt@rdna s_wait_idle s_wait_event@rdna
    16:s_trap s_round_mode s_denorm_mode 20:s_barrier_wait@gfx12 s_barrier_leave@gfx12
    31:s_code_end s_branch s_cbranch_scc0 s_cbranch_scc1 s_cbranch_vccz s_cbranch_vccnz
    s_cbranch_execz s_cbranch_execnz s_cbranch_cdbgsys@gfx11 s_cbranch_cdbguser@gfx11
    s_cbranch_cdbgsys_or_user@gfx11 s_cbranch_cdbgsys_and_user@gfx11 48:s_endpgm s_endpgm_saved
    s_endpgm_ordered_ps_done@gfx11 52:s_wakeup s_setprio s_sendmsg s_sendmsghalt s_incperflevel
    s_decperflevel s_ttracedata s_ttracedata_imm s_icache_inv s_barrier@gfx11
    s_setprio_inc_wg@gfx1250 64:s_wait_loadcnt@gfx12 s_wait_storecnt@gfx12
    s_wait_samplecnt@gfx1201 s_wait_bvhcnt@gfx1201 s_wait_expcnt@gfx1201 s_wait_xcnt@gfx1250
    s_wait_dscnt@gfx12 s_wait_kmcnt@gfx12 s_wait_loadcnt_dscnt@gfx12 s_wait_storecnt_dscnt@gfx12
    s_wait_asynccnt@gfx1250 s_wait_tensorcnt@gfx1250)";

constexpr std::string_view kSmem = R"(
    s_load_b32 s_load_b64 s_load_b128 s_load_b256 s_load_b512 s_load_b96@gfx12
    8:s_buffer_load_b32@gfx11|s_load_i8 s_buffer_load_b64@gfx11|s_load_u8
    s_buffer_load_b128@gfx11|s_load_i16 s_buffer_load_b256@gfx11|s_load_u16
    s_buffer_load_b512@gfx11 16:s_buffer_load_b32@gfx12 s_buffer_load_b64@gfx12
    s_buffer_load_b128@gfx12 s_buffer_load_b256@gfx12 s_buffer_load_b512@gfx12
    s_buffer_load_b96@gfx12 24:s_buffer_load_i8@gfx12 s_buffer_load_u8@gfx12
    s_buffer_load_i16@gfx12 s_buffer_load_u16@gfx12 32:s_gl1_inv@gfx11 s_dcache_inv s_atc_probe
    s_atc_probe_buffer s_prefetch_inst@gfx12 s_prefetch_inst_pc_rel@gfx12 s_prefetch_data@gfx12
    s_buffer_prefetch_data@gfx12 s_prefetch_data_pc_rel@gfx12)";

constexpr std::string_view kVop2 = R"(
    1:v_cndmask_b32 v_dot2acc_f32_f16@gfx11|v_add_f64 v_add_f32 v_sub_f32 v_subrev_f32
    v_fmac_dx9_zero_f32@gfx11|v_mul_f64 v_mul_dx9_zero_f32 v_mul_f32 v_mul_i32_i24
    v_mul_hi_i32_i24 v_mul_u32_u24 v_mul_hi_u32_u24 v_min_num_f64@gfx12 v_max_num_f64@gfx12
    v_min_f32@gfx11 v_max_f32@gfx11 v_min_i32 v_max_i32 v_min_u32 v_max_u32 v_min_num_f32@gfx12
    v_max_num_f32@gfx12 v_fmac_f64@gfx1250 v_lshlrev_b32 v_lshrrev_b32 v_ashrrev_i32 v_and_b32
    v_or_b32 v_xor_b32 v_xnor_b32 v_lshlrev_b64@gfx12 v_add_co_ci_u32 v_sub_co_ci_u32
    v_subrev_co_ci_u32 v_fmamk_f64@gfx1250 v_fmaak_f64@gfx1250 v_add_nc_u32 v_sub_nc_u32
    v_subrev_nc_u32 v_add_nc_u64@gfx1250 v_sub_nc_u64@gfx1250 v_mul_u64@gfx1250 v_fmac_f32
    v_fmamk_f32 v_fmaak_f32 47:v_cvt_pk_rtz_f16_f32 v_min_num_f16@gfx12 v_max_num_f16@gfx12
    v_add_f16 v_sub_f16 v_subrev_f16 v_mul_f16 v_fmac_f16 v_fmamk_f16 v_fmaak_f16 v_max_f16@gfx11
    v_min_f16@gfx11 v_ldexp_f16 v_pk_fmac_f16)";

constexpr std::string_view kVop1 = R"(
    v_nop v_mov_b32 v_readfirstlane_b32 v_cvt_i32_f64 v_cvt_f64_i32 v_cvt_f32_i32 v_cvt_f32_u32
    v_cvt_u32_f32 v_cvt_i32_f32 10:v_cvt_f16_f32 v_cvt_f32_f16 v_cvt_nearest_i32_f32
    v_cvt_floor_i32_f32 v_cvt_off_f32_i4 v_cvt_f32_f64 v_cvt_f64_f32 v_cvt_f32_ubyte0
    v_cvt_f32_ubyte1 v_cvt_f32_ubyte2 v_cvt_f32_ubyte3 v_cvt_u32_f64 v_cvt_f64_u32 v_trunc_f64
    v_ceil_f64 v_rndne_f64 v_floor_f64 v_pipeflush v_mov_b16 v_mov_b64@gfx1250 v_tanh_f32@gfx1250
    v_tanh_f16@gfx1250 v_fract_f32 v_trunc_f32 v_ceil_f32 v_rndne_f32 v_floor_f32 v_exp_f32
    39:v_log_f32 42:v_rcp_f32 v_rcp_iflag_f32 46:v_rsq_f32 v_rcp_f64 49:v_rsq_f64 51:v_sqrt_f32
    v_sqrt_f64 v_sin_f32 v_cos_f32 v_not_b32 v_bfrev_b32 v_clz_i32_u32 v_ctz_i32_b32 v_cls_i32
    v_frexp_exp_i32_f64 v_frexp_mant_f64 v_fract_f64 v_frexp_exp_i32_f32 v_frexp_mant_f32
    66:v_movreld_b32 v_movrels_b32 v_movrelsd_b32 72:v_movrelsd_2_b32
    v_permlane16_swap_b32@gfx1250 v_tanh_bf16@gfx1250 v_prng_b32@gfx1250 80:v_cvt_f16_u16
    v_cvt_f16_i16 v_cvt_u16_f16 v_cvt_i16_f16 v_rcp_f16 v_sqrt_f16 v_rsq_f16 v_log_f16 v_exp_f16
    v_frexp_mant_f16 v_frexp_exp_i16_f16 v_floor_f16 v_ceil_f16 v_trunc_f16 v_rndne_f16
    v_fract_f16 v_sin_f16 v_cos_f16 v_sat_pk_u8_i16 v_cvt_norm_i16_f16 v_cvt_norm_u16_f16
    v_swap_b32 v_swap_b16 v_permlane64_b32 v_swaprel_b32 v_not_b16 v_cvt_i32_i16 v_cvt_u32_u16
    v_cvt_f32_fp8@gfx12 v_cvt_f32_bf8@gfx12 v_cvt_pk_f32_fp8@gfx12 v_cvt_pk_f32_bf8@gfx12
    114:v_cvt_f32_bf16@gfx1250 v_sat_pk4_i4_i8@gfx1250 v_sat_pk4_u4_u8@gfx1250
    v_cvt_pk_f16_fp8@gfx1250 v_cvt_pk_f16_bf8@gfx1250 v_cvt_f16_fp8@gfx1250 v_cvt_f16_bf8@gfx1250
    v_rcp_bf16@gfx1250 v_sqrt_bf16@gfx1250 v_rsq_bf16@gfx1250 v_log_bf16@gfx1250
    v_exp_bf16@gfx1250 v_sin_bf16@gfx1250 v_cos_bf16@gfx1250)";

constexpr std::string_view kVop3 = R"(
    521:v_fma_dx9_zero_f32 v_mad_i32_i24 v_mad_u32_u24 v_cubeid_f32 v_cubesc_f32 v_cubetc_f32
    v_cubema_f32 v_bfe_u32 v_bfe_i32 v_bfi_b32 v_fma_f32 v_fma_f64 v_lerp_u8 v_alignbit_b32
    v_alignbyte_b32 v_mullit_f32 v_min3_f32@gfx11 v_min3_i32 v_min3_u32 v_max3_f32@gfx11
    v_max3_i32 v_max3_u32 v_med3_f32@gfx11 v_med3_i32 v_med3_u32 v_sad_u8 v_sad_hi_u8 v_sad_u16
    v_sad_u32 v_cvt_pk_u8_f32 v_div_fixup_f32 v_div_fixup_f64 v_min3_num_f32@gfx12
    v_max3_num_f32@gfx12 v_min3_num_f16@gfx12 v_max3_num_f16@gfx12 v_minimum3_f32@gfx12
    v_maximum3_f32@gfx12 v_minimum3_f16@gfx12 v_maximum3_f16@gfx12 v_med3_num_f32@gfx12
    v_med3_num_f16@gfx12 v_bitop3_b16@gfx1250 v_bitop3_b32@gfx1250 v_mad_u32@gfx1250
    567:v_div_fmas_f32 v_div_fmas_f64 v_msad_u8 v_qsad_pk_u16_u8 v_mqsad_pk_u16_u8
    573:v_mqsad_u32_u8 575:v_perm_pk16_b4_u4@gfx1250 v_xor3_b32 v_mad_u16
    v_perm_pk16_b6_u4@gfx1250 v_perm_pk16_b8_u4@gfx1250 v_perm_b32 v_xad_u32 v_lshl_add_u32
    v_add_lshl_u32 v_fma_f16 v_min3_f16@gfx11 v_min3_i16 v_min3_u16 v_max3_f16@gfx11 v_max3_i16
    v_max3_u16 v_med3_f16@gfx11 v_med3_i16 v_med3_u16 v_lshl_add_u64@gfx1250 v_mad_i16
    v_div_fixup_f16 v_add3_u32 v_lshl_or_b32 v_and_or_b32 v_or3_b32 v_mad_u32_u16 v_mad_i32_i16
    v_permlane16_b32 v_permlanex16_b32 v_cndmask_b16 v_maxmin_f32@gfx11|v_add_max_i32@gfx1250
    v_minmax_f32@gfx11|v_add_max_u32@gfx1250 v_maxmin_f16@gfx11|v_add_min_i32@gfx1250
    v_minmax_f16@gfx11|v_add_min_u32@gfx1250 v_maxmin_u32 v_minmax_u32 v_maxmin_i32 v_minmax_i32
    v_dot2_f16_f16@rdna v_dot2_bf16_bf16@rdna v_minmax_num_f32@gfx12 v_maxmin_num_f32@gfx12
    v_minmax_num_f16@gfx12 v_maxmin_num_f16@gfx12 v_minimummaximum_f32@gfx12
    v_maximumminimum_f32@gfx12 v_minimummaximum_f16@gfx12 v_maximumminimum_f16@gfx12
    v_permlane_bcast_b32@gfx1250 v_permlane_up_b32@gfx1250 v_permlane_down_b32@gfx1250
    v_permlane_xor_b32@gfx1250 640:v_s_exp_f32@gfx12 v_s_exp_f16@gfx12 v_s_log_f32@gfx12
    v_s_log_f16@gfx12 v_s_rcp_f32@gfx12 v_s_rcp_f16@gfx12 v_s_rsq_f32@gfx12 v_s_rsq_f16@gfx12
    v_s_sqrt_f32@gfx12 v_s_sqrt_f16@gfx12 656:v_ashr_pk_i8_i32@gfx1250 v_ashr_pk_u8_i32@gfx1250
    663:v_cvt_scalef32_sr_pk8_fp4_f32@gfx1250 v_cvt_scalef32_sr_pk8_fp8_f32@gfx1250
    v_cvt_scalef32_sr_pk8_bf8_f32@gfx1250 671:v_cvt_scale_pk8_f16_fp4@gfx1250
    v_cvt_scale_pk8_bf16_fp4@gfx1250 v_cvt_scale_pk8_f32_fp4@gfx1250
    680:v_cvt_scale_pk8_f16_fp8@gfx1250 v_cvt_scale_pk8_bf16_fp8@gfx1250
    v_cvt_scale_pk8_f32_fp8@gfx1250 v_cvt_scale_pk8_f16_bf8@gfx1250
    v_cvt_scale_pk8_bf16_bf8@gfx1250 v_cvt_scale_pk8_f32_bf8@gfx1250
    688:v_cvt_scalef32_pk8_fp4_f32@gfx1250 691:v_cvt_scalef32_pk8_fp4_f16@gfx1250
    v_cvt_scalef32_pk8_fp8_bf16@gfx1250 v_cvt_scalef32_pk8_bf8_bf16@gfx1250
    696:v_cvt_scalef32_pk8_fp4_bf16@gfx1250 v_cvt_scalef32_sr_pk8_fp4_f16@gfx1250
    700:v_cvt_scalef32_sr_pk8_fp4_bf16@gfx1250 703:v_cvt_scalef32_sr_pk8_fp8_f16@gfx1250
    v_cvt_scalef32_sr_pk8_fp8_bf16@gfx1250 v_cvt_scalef32_sr_pk8_bf8_f16@gfx1250
    v_cvt_scalef32_sr_pk8_bf8_bf16@gfx1250 v_cvt_scalef32_pk8_fp8_f32@gfx1250
    v_cvt_scalef32_pk8_fp8_f16@gfx1250 v_cvt_scalef32_pk8_bf8_f32@gfx1250
    v_cvt_scalef32_pk8_bf8_f16@gfx1250 v_cvt_scale_pk16_f16_fp6@gfx1250
    v_cvt_scale_pk16_bf16_fp6@gfx1250 v_cvt_scale_pk16_f32_fp6@gfx1250
    v_cvt_scale_pk16_f16_bf6@gfx1250 v_cvt_scale_pk16_bf16_bf6@gfx1250
    v_cvt_scale_pk16_f32_bf6@gfx1250 v_cvt_scalef32_pk16_fp6_f32@gfx1250
    v_cvt_scalef32_pk16_bf6_f32@gfx1250 v_cvt_scalef32_pk16_fp6_f16@gfx1250
    v_cvt_scalef32_pk16_bf6_f16@gfx1250 v_cvt_scalef32_pk16_fp6_bf16@gfx1250
    v_cvt_scalef32_pk16_bf6_bf16@gfx1250 v_cvt_scalef32_sr_pk16_fp6_f32@gfx1250
    v_cvt_scalef32_sr_pk16_bf6_f32@gfx1250 v_cvt_scalef32_sr_pk16_fp6_f16@gfx1250
    v_cvt_scalef32_sr_pk16_bf6_f16@gfx1250 v_cvt_scalef32_sr_pk16_fp6_bf16@gfx1250
    v_cvt_scalef32_sr_pk16_bf6_bf16@gfx1250 762:v_mad_nc_u64_u32@gfx1250 v_mad_nc_i64_i32@gfx1250
    v_div_scale_f32 v_div_scale_f64 v_mad_u64_u32@gfx11|v_mad_co_u64_u32
    v_mad_i64_i32@gfx11|v_mad_co_i64_i32 v_add_co_u32 v_sub_co_u32 v_subrev_co_u32 v_add_nc_u16
    v_sub_nc_u16 v_mul_lo_u16 v_cvt_pk_i16_f32 v_cvt_pk_u16_f32 777:v_max_u16 v_max_i16 v_min_u16
    v_min_i16 v_add_nc_i16 v_sub_nc_i16 v_permlane16_var_b32@gfx12 v_permlanex16_var_b32@gfx12
    v_pack_b32_f16 v_cvt_pk_norm_i16_f16 v_cvt_pk_norm_u16_f16 v_permlane_idx_gen_b32@gfx1250
    792:v_min_u64@gfx1250 v_max_u64@gfx1250 v_min_i64@gfx1250 v_max_i64@gfx1250 v_ldexp_f32
    v_bfm_b32 v_bcnt_u32_b32 v_mbcnt_lo_u32_b32 v_mbcnt_hi_u32_b32 v_cvt_pk_norm_i16_f32
    v_cvt_pk_norm_u16_f32 v_cvt_pk_u16_u32 v_cvt_pk_i16_i32 v_sub_nc_i32 v_add_nc_i32
    v_add_f64@gfx11 v_mul_f64@gfx11 v_min_f64@gfx11 v_max_f64@gfx11 v_ldexp_f64 v_mul_lo_u32
    v_mul_hi_u32 v_mul_hi_i32 v_trig_preop_f64 824:v_lshlrev_b16 v_lshrrev_b16 v_ashrrev_i16
    828:v_lshlrev_b64@gfx11 v_lshrrev_b64 v_ashrrev_i64 833:v_minimum_f64@gfx12
    v_maximum_f64@gfx12 864:v_readlane_b32 v_writelane_b32 v_and_b16 v_or_b16 v_xor_b16
    v_minimum_f32@gfx12 v_maximum_f32@gfx12 v_minimum_f16@gfx12 v_maximum_f16@gfx12
    v_cvt_pk_fp8_f32@gfx12 v_cvt_pk_bf8_f32@gfx12 v_cvt_sr_fp8_f32@gfx12 v_cvt_sr_bf8_f32@gfx12
    v_cvt_pk_bf16_f32@gfx1250 v_cvt_sr_pk_bf16_f32@gfx1250 v_cvt_pk_f16_f32@gfx1250
    v_cvt_sr_pk_f16_f32@gfx1250 882:v_cvt_pk_fp8_f16@gfx1250 v_cvt_pk_bf8_f16@gfx1250
    v_cvt_sr_fp8_f16@gfx1250 v_cvt_sr_bf8_f16@gfx1250)";

constexpr std::string_view kVop3p = R"(
    v_pk_mad_i16 v_pk_mul_lo_u16 v_pk_add_i16 v_pk_sub_i16 v_pk_lshlrev_b16 v_pk_lshrrev_b16
    v_pk_ashrrev_i16 v_pk_max_i16 v_pk_min_i16 v_pk_mad_u16 v_pk_add_u16 v_pk_sub_u16
    v_pk_max_u16 v_pk_min_u16 v_pk_fma_f16 v_pk_add_f16 v_pk_mul_f16
    v_pk_min_f16@gfx11|v_pk_fma_bf16@gfx1250 v_pk_max_f16@gfx11 v_dot2_f32_f16@rdna
    v_pk_add_max_i16@gfx1250 v_pk_add_max_u16@gfx1250 v_dot4_i32_iu8 v_dot4_u32_u8 v_dot8_i32_iu4
    v_dot8_u32_u4 v_dot2_f32_bf16@rdna v_pk_min_num_f16@gfx12 v_pk_max_num_f16@gfx12
    v_pk_minimum_f16@gfx12 v_pk_maximum_f16@gfx12 v_pk_fma_f32@gfx1250 v_fma_mix_f32
    v_fma_mixlo_f16 v_fma_mixhi_f16 v_pk_add_bf16@gfx1250 v_dot4_f32_fp8_bf8@gfx1201
    v_dot4_f32_bf8_fp8@gfx1201 v_dot4_f32_fp8_fp8@gfx1201 v_dot4_f32_bf8_bf8@gfx1201
    v_pk_mul_f32@gfx1250 v_pk_add_f32@gfx1250 v_pk_mul_bf16@gfx1250 v_pk_min_num_bf16@gfx1250
    v_pk_max_num_bf16@gfx1250 v_pk_add_min_i16@gfx1250 v_pk_add_min_u16@gfx1250
    v_pk_max3_i16@gfx1250 v_pk_max3_u16@gfx1250 v_pk_min3_i16@gfx1250 v_pk_min3_u16@gfx1250
    v_wmma_f32_16x16x128_f8f6f4@gfx1250 54:v_pk_minimum3_f16@gfx1250 v_pk_maximum3_f16@gfx1250
    v_pk_min3_num_f16@gfx1250 v_pk_max3_num_f16@gfx1250 61:v_fma_mix_f32_bf16@gfx1250
    v_fma_mixlo_bf16@gfx1250 v_fma_mixhi_bf16@gfx1250 v_wmma_f32_16x16x16_f16@rdna
    v_wmma_f32_16x16x16_bf16@rdna v_wmma_f16_16x16x16_f16@rdna v_wmma_bf16_16x16x16_bf16@rdna
    v_wmma_i32_16x16x16_iu8@rdna v_wmma_i32_16x16x16_iu4@rdna v_wmma_f32_16x16x16_fp8_fp8@gfx1201
    v_wmma_f32_16x16x16_fp8_bf8@gfx1201 v_wmma_f32_16x16x16_bf8_fp8@gfx1201
    v_wmma_f32_16x16x16_bf8_bf8@gfx1201 v_wmma_i32_16x16x32_iu4@gfx1201
    80:v_swmmac_f32_16x16x32_f16@gfx1201 v_swmmac_f32_16x16x32_bf16@gfx1201
    v_swmmac_f16_16x16x32_f16@gfx1201 v_swmmac_bf16_16x16x32_bf16@gfx1201
    v_swmmac_i32_16x16x32_iu8@gfx1201 v_swmmac_i32_16x16x32_iu4@gfx1201
    v_swmmac_i32_16x16x64_iu4@gfx1201 v_swmmac_f32_16x16x32_fp8_fp8@gfx1201
    v_swmmac_f32_16x16x32_fp8_bf8@gfx1201 v_swmmac_f32_16x16x32_bf8_fp8@gfx1201
    v_swmmac_f32_16x16x32_bf8_bf8@gfx1201 93:v_wmma_f32_16x16x4_f32@gfx1250
    96:v_wmma_f32_16x16x32_f16@gfx1250 v_wmma_f16_16x16x32_f16@gfx1250
    v_wmma_f32_16x16x32_bf16@gfx1250 v_wmma_bf16_16x16x32_bf16@gfx1250
    v_wmma_bf16f32_16x16x32_bf16@gfx1250 v_swmmac_f32_16x16x64_f16@gfx1250
    v_swmmac_f32_16x16x64_bf16@gfx1250 v_swmmac_f16_16x16x64_f16@gfx1250
    v_swmmac_bf16_16x16x64_bf16@gfx1250 v_swmmac_bf16f32_16x16x64_bf16@gfx1250
    v_wmma_f32_16x16x64_fp8_fp8@gfx1250 v_wmma_f32_16x16x64_fp8_bf8@gfx1250
    v_wmma_f32_16x16x64_bf8_fp8@gfx1250 v_wmma_f32_16x16x64_bf8_bf8@gfx1250
    v_wmma_f16_16x16x64_fp8_fp8@gfx1250 v_wmma_f16_16x16x64_fp8_bf8@gfx1250
    v_wmma_f16_16x16x64_bf8_fp8@gfx1250 v_wmma_f16_16x16x64_bf8_bf8@gfx1250
    v_wmma_i32_16x16x64_iu8@gfx1250 v_swmmac_f32_16x16x128_fp8_fp8@gfx1250
    v_swmmac_f32_16x16x128_fp8_bf8@gfx1250 v_swmmac_f32_16x16x128_bf8_fp8@gfx1250
    v_swmmac_f32_16x16x128_bf8_bf8@gfx1250 v_swmmac_f16_16x16x128_fp8_fp8@gfx1250
    v_swmmac_f16_16x16x128_fp8_bf8@gfx1250 v_swmmac_f16_16x16x128_bf8_fp8@gfx1250
    v_swmmac_f16_16x16x128_bf8_bf8@gfx1250 v_swmmac_i32_16x16x128_iu8@gfx1250
    128:v_wmma_f32_16x16x128_fp8_fp8@gfx1250 v_wmma_f32_16x16x128_fp8_bf8@gfx1250
    v_wmma_f32_16x16x128_bf8_fp8@gfx1250 v_wmma_f32_16x16x128_bf8_bf8@gfx1250
    v_wmma_f16_16x16x128_fp8_fp8@gfx1250 v_wmma_f16_16x16x128_fp8_bf8@gfx1250
    v_wmma_f16_16x16x128_bf8_fp8@gfx1250 v_wmma_f16_16x16x128_bf8_bf8@gfx1250
    v_wmma_f32_32x16x128_f4@gfx1250)";

constexpr std::string_view kVopd = R"(
    fmac_f32 fmaak_f32 fmamk_f32 mul_f32 add_f32 sub_f32 subrev_f32 mul_dx9_zero_f32 mov_b32
    cndmask_b32 max_f32@gfx11|max_num_f32 min_f32@gfx11|min_num_f32 dot2acc_f32_f16@rdna
    dot2acc_f32_bf16@rdna 16:add_nc_u32 lshlrev_b32 and_b32@rdna|bitop2_b32 fma_f32@gfx1250
    sub_nc_u32@gfx1250 lshrrev_b32@gfx1250 ashrrev_i32@gfx1250 max_i32@gfx1250 min_i32@gfx1250
    32:fma_f64@gfx1250 add_f64@gfx1250 mul_f64@gfx1250 max_num_f64@gfx1250 min_num_f64@gfx1250)";

constexpr std::string_view kDs = R"(
    ds_add_u32 ds_sub_u32 ds_rsub_u32 ds_inc_u32 ds_dec_u32 ds_min_i32 ds_max_i32 ds_min_u32
    ds_max_u32 ds_and_b32 ds_or_b32 ds_xor_b32 ds_mskor_b32 ds_store_b32 ds_store_2addr_b32
    ds_store_2addr_stride64_b32 ds_cmpstore_b32 ds_cmpstore_f32@gfx11
    ds_min_f32@gfx11|ds_min_num_f32 ds_max_f32@gfx11|ds_max_num_f32 ds_nop ds_add_f32
    30:ds_store_b8 ds_store_b16 ds_add_rtn_u32 ds_sub_rtn_u32 ds_rsub_rtn_u32 ds_inc_rtn_u32
    ds_dec_rtn_u32 ds_min_rtn_i32 ds_max_rtn_i32 ds_min_rtn_u32 ds_max_rtn_u32 ds_and_rtn_b32
    ds_or_rtn_b32 ds_xor_rtn_b32 ds_mskor_rtn_b32 ds_storexchg_rtn_b32 ds_storexchg_2addr_rtn_b32
    ds_storexchg_2addr_stride64_rtn_b32 ds_cmpstore_rtn_b32 ds_cmpstore_rtn_f32@gfx11
    ds_min_rtn_f32@gfx11|ds_min_num_rtn_f32 ds_max_rtn_f32@gfx11|ds_max_num_rtn_f32
    ds_wrap_rtn_b32@gfx11 ds_swizzle_b32 ds_load_b32 ds_load_2addr_b32 ds_load_2addr_stride64_b32
    ds_load_i8 ds_load_u8 ds_load_i16 ds_load_u16 ds_consume ds_append 64:ds_add_u64 ds_sub_u64
    ds_rsub_u64 ds_inc_u64 ds_dec_u64 ds_min_i64 ds_max_i64 ds_min_u64 ds_max_u64 ds_and_b64
    ds_or_b64 ds_xor_b64 ds_mskor_b64 ds_store_b64 ds_store_2addr_b64 ds_store_2addr_stride64_b64
    ds_cmpstore_b64 ds_cmpstore_f64@gfx11 ds_min_f64@gfx11|ds_min_num_f64
    ds_max_f64@gfx11|ds_max_num_f64 ds_add_f64@gfx1250
    86:ds_atomic_async_barrier_arrive_b64@gfx1250 96:ds_add_rtn_u64 ds_sub_rtn_u64
    ds_rsub_rtn_u64 ds_inc_rtn_u64 ds_dec_rtn_u64 ds_min_rtn_i64 ds_max_rtn_i64 ds_min_rtn_u64
    ds_max_rtn_u64 ds_and_rtn_b64 ds_or_rtn_b64 ds_xor_rtn_b64 ds_mskor_rtn_b64
    ds_storexchg_rtn_b64 ds_storexchg_2addr_rtn_b64 ds_storexchg_2addr_stride64_rtn_b64
    ds_cmpstore_rtn_b64 ds_cmpstore_rtn_f64@gfx11 ds_min_rtn_f64@gfx11|ds_min_num_rtn_f64
    ds_max_rtn_f64@gfx11|ds_max_num_rtn_f64 ds_add_rtn_f64@gfx1250
    ds_atomic_barrier_arrive_rtn_b64@gfx1250 ds_load_b64 ds_load_2addr_b64
    ds_load_2addr_stride64_b64 ds_add_rtn_f32 126:ds_condxchg32_rtn_b64 152:ds_cond_sub_u32@gfx12
    ds_sub_clamp_u32@gfx12 ds_pk_add_f16@gfx12 ds_pk_add_bf16@gfx12 160:ds_store_b8_d16_hi
    ds_store_b16_d16_hi ds_load_u8_d16 ds_load_u8_d16_hi ds_load_i8_d16 ds_load_i8_d16_hi
    ds_load_u16_d16 ds_load_u16_d16_hi ds_cond_sub_rtn_u32@gfx12 ds_sub_clamp_rtn_u32@gfx12
    ds_pk_add_rtn_f16@gfx12 ds_pk_add_rtn_bf16@gfx12 173:ds_bvh_stack_rtn_b32@gfx11
    176:ds_store_addtid_b32 ds_load_addtid_b32 ds_permute_b32 ds_bpermute_b32
    205:ds_bpermute_fi_b32@gfx12 222:ds_store_b96 ds_store_b128
    ds_bvh_stack_push4_pop1_rtn_b32@gfx1201 ds_bvh_stack_push8_pop1_rtn_b32@gfx1201
    ds_bvh_stack_push8_pop2_rtn_b64@gfx1201 250:ds_load_tr4_b64@gfx1250 ds_load_tr6_b96@gfx1250
    ds_load_tr16_b128@gfx1250 ds_load_tr8_b64@gfx1250 ds_load_b96 ds_load_b128)";

constexpr std::string_view kLoadsAndStores = R"(
    16:load_u8 load_i8 load_u16 load_i16 load_b32 load_b64 load_b96 load_b128 store_b8 store_b16
    store_b32 store_b64 store_b96 store_b128 load_d16_u8 load_d16_i8 load_d16_b16 load_d16_hi_u8
    load_d16_hi_i8 load_d16_hi_b16 store_d16_hi_b8 store_d16_hi_b16)";

constexpr std::string_view kAtomics = R"(
    51:atomic_swap_b32 atomic_cmpswap_b32 atomic_add_u32 atomic_sub_u32
    atomic_csub_u32@gfx11|atomic_sub_clamp_u32 atomic_min_i32 atomic_min_u32 atomic_max_i32
    atomic_max_u32 atomic_and_b32 atomic_or_b32 atomic_xor_b32 atomic_inc_u32 atomic_dec_u32
    atomic_swap_b64 atomic_cmpswap_b64 atomic_add_u64 atomic_sub_u64 atomic_min_i64
    atomic_min_u64 atomic_max_i64 atomic_max_u64 atomic_and_b64 atomic_or_b64 atomic_xor_b64
    atomic_inc_u64 atomic_dec_u64 80:atomic_cmpswap_f32@gfx11|atomic_cond_sub_u32
    atomic_min_f32@gfx11|atomic_min_num_f32 atomic_max_f32@gfx11|atomic_max_num_f32
    85:atomic_add_f64@gfx1250 atomic_add_f32 89:atomic_pk_add_f16@gfx12 atomic_pk_add_bf16@gfx12
    atomic_min_num_f64@gfx1250 atomic_max_num_f64@gfx1250)";

constexpr std::string_view kBuffer = R"(
    load_format_x@rdna load_format_xy@rdna load_format_xyz@rdna load_format_xyzw@rdna
    store_format_x@rdna store_format_xy@rdna store_format_xyz@rdna store_format_xyzw@rdna
    load_d16_format_x@rdna load_d16_format_xy@rdna load_d16_format_xyz@rdna
    load_d16_format_xyzw@rdna store_d16_format_x@rdna store_d16_format_xy@rdna
    store_d16_format_xyz@rdna store_d16_format_xyzw@rdna 38:load_d16_hi_format_x@rdna
    store_d16_hi_format_x@rdna 43:gl0_inv@gfx11 gl1_inv@gfx11)";

constexpr std::string_view kFlat = R"(
    93:prefetch_b8@gfx1250 112:load_monitor_b32@gfx1250 load_monitor_b64@gfx1250
    load_monitor_b128@gfx1250)";

constexpr std::string_view kScratch = R"(
    83:load_block@gfx12 store_block@gfx12)";

constexpr std::string_view kGlobal = R"(
    40:load_addtid_b32 store_addtid_b32 43:inv@gfx12 wb@gfx12 79:wbinv@gfx12 83:load_block@gfx12
    store_block@gfx12 87:load_tr_b128@gfx1201|load_tr16_b128@gfx1250
    load_tr_b64@gfx1201|load_tr8_b64@gfx1250 93:prefetch_b8@gfx1250
    95:load_async_to_lds_b8@gfx1250 load_async_to_lds_b32@gfx1250 load_async_to_lds_b64@gfx1250
    load_async_to_lds_b128@gfx1250 store_async_from_lds_b8@gfx1250
    store_async_from_lds_b32@gfx1250 store_async_from_lds_b64@gfx1250
    store_async_from_lds_b128@gfx1250 cluster_load_b32@gfx1250 cluster_load_b64@gfx1250
    cluster_load_b128@gfx1250 cluster_load_async_to_lds_b8@gfx1250
    cluster_load_async_to_lds_b32@gfx1250 cluster_load_async_to_lds_b64@gfx1250
    cluster_load_async_to_lds_b128@gfx1250 tensor_save@gfx1250 tensor_stop@gfx1250
    load_monitor_b32@gfx1250 load_monitor_b64@gfx1250 load_monitor_b128@gfx1250
    atomic_ordered_add_b64@gfx1201|load_tr4_b64@gfx1250 load_tr6_b96@gfx1250)";

// Many instructions of GFX9 have only changed their names. Each rule applies in turn.
constexpr std::pair<std::string_view, std::string_view> kFormerNames[] = {
    {"v_dual_", "v_"},
    {"_t_f", "_tru_f"},
    {"s_add_co_ci", "s_addc"},
    {"s_sub_co_ci", "s_subb"},
    {"s_add_co", "s_add"},
    {"s_sub_co", "s_sub"},
    {"s_addk_co", "s_addk"},
    {"v_add_co_ci", "v_addc_co"},
    {"v_sub_co_ci", "v_subb_co"},
    {"v_subrev_co_ci", "v_subbrev_co"},
    {"v_mad_co", "v_mad"},
    {"_nc_", "_"},
    {"_num_", "_"},
    {"_not0", "n1"},
    {"_not1", "n2"},
    {"s_ctz", "s_ff1"},
    {"s_clz_i32_u", "s_flbit_i32_b"},
    {"s_cls", "s_flbit"},
    {"v_ctz_i32", "v_ffbl"},
    {"v_clz_i32", "v_ffbh"},
    {"v_cls", "v_ffbh"},
    {"_pc_i64", "pc_b64"},
    {"s_call_i64", "s_call_b64"},
    {"dx9_zero", "legacy"},
    {"pk_rtz", "pkrtz"},
    {"pk_norm", "pknorm"},
    {"cvt_nearest", "cvt_rpi"},
    {"cvt_floor", "cvt_flr"},
    {"dot2acc", "dot2c"},
    {"ds_load", "ds_read"},
    {"ds_storexchg", "ds_wrxchg"},
    {"ds_store", "ds_write"},
    {"_2addr_stride64", "2st64"},
    {"_2addr", "2"},
    {"atomic_swap", "atomic_wrxchg"},
    {"atomic_cmpswap", "atomic_cmpstore"},
    {"atomic_csub", "atomic_sub_clamp"},
};

// The few that kept their names and changed their operands are listed as "name@gfx11".
const Semantics* meaning_of(const std::string& mnemonic) {
  if (const Semantics* changed = find_semantics(mnemonic + "@gfx11")) return changed;
  if (const Semantics* same = find_semantics(mnemonic)) return same;
  std::string name = mnemonic;
  for (const auto& [now, before] : kFormerNames) {
    if (const size_t at = name.find(now); at != name.npos) name.replace(at, now.size(), before);
  }
  return find_semantics(name);
}

// The tests that are always false or always true went after GFX11, and those of 16-bit integers
// before it.
void add_comparisons(OpcodeTable& table, std::string_view family, u32 number) {
  for (const std::string_view type :
       {"f16", "f32", "f64", "i16", "u16", "i32", "u32", "i64", "u64"}) {
    const u32 count = type[0] == 'f' ? 16 : 8;
    for (u32 i = 0; i < count; ++i, ++number) {
      const bool trivial = i == 0 || i == count - 1;
      if (trivial && count == 8 && type.ends_with("16")) continue;
      const char* test = i == 15 ? "t" : count == 16 ? kFloatPredicates[i] : kIntegerPredicates[i];
      table.add(Space::vop3, number, concat(family, test, "_", type), trivial ? "gfx11" : "");
    }
  }
  table.add_list(Space::vop3, "29:class_f16 class_f32 class_f64", family, number);
}

}  // namespace

OpcodeTable opcodes(const Target& target) {
  OpcodeTable table(target, meaning_of);
  table.add_list(Space::sop2, kSop2);
  table.add_list(Space::sopk, kSopk);
  table.add_list(Space::sop1, kSop1);
  table.add_list(Space::sopc, kSopc);
  table.add_list(Space::sopp, kSopp);
  table.add_list(Space::smem, kSmem);
  table.add_list(Space::vop3, kVop3);
  table.add_list(Space::vop3p, kVop3p);
  table.add_list(Space::ds, kDs);
  add_comparisons(table, "v_cmp_", 0);
  add_comparisons(table, "v_cmpx_", 128);
  table.add_list(Space::vop3, kVop2, "", 256);
  table.add_list(Space::vop3, kVop1, "", 384);
  table.add_list(Space::vopd, kVopd, "v_dual_");
  for (const auto list : {kLoadsAndStores, kAtomics, kBuffer})
    table.add_list(Space::buffer, list, "buffer_");
  for (const auto list : {kLoadsAndStores, kAtomics, kFlat})
    table.add_list(Space::flat, list, "flat_");
  for (const auto list : {kLoadsAndStores, kAtomics, kGlobal})
    table.add_list(Space::global, list, "global_");
  for (const auto list : {kLoadsAndStores, kScratch})
    table.add_list(Space::scratch, list, "scratch_");
  return table;
}

}  // namespace emu::gfx11
