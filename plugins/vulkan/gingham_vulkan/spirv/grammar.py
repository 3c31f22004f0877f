"""The numbers that Khronos's SPIR-V grammar gives to the words that the renderer uses."""


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (each.split("=") for each in text.split())}


OPCODES = _table("""
    Capability=17 Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15
    ExecutionMode=16 TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28
    TypeStruct=30 TypePointer=32 TypeFunction=33 ConstantTrue=41 ConstantFalse=42 Constant=43
    Function=54 FunctionParameter=55 FunctionEnd=56 FunctionCall=57 Variable=59 Load=61 Store=62
    AccessChain=65 Decorate=71 MemberDecorate=72 CompositeConstruct=80 CompositeExtract=81
    CompositeInsert=82 ConvertFToU=109 ConvertFToS=110 ConvertSToF=111 ConvertUToF=112 UConvert=113
    SConvert=114 FConvert=115 ConvertUToPtr=120 Bitcast=124 SNegate=126 FNegate=127 IAdd=128
    FAdd=129 ISub=130 FSub=131 IMul=132 FMul=133 UDiv=134 SDiv=135 FDiv=136 UMod=137 IsNan=156
    LogicalEqual=164 LogicalNotEqual=165 LogicalOr=166 LogicalAnd=167 LogicalNot=168 Select=169
    IEqual=170 INotEqual=171 ULessThan=176 SLessThan=177 ULessThanEqual=178 SLessThanEqual=179
    FOrdEqual=180 FUnordNotEqual=183 FOrdLessThan=184 FOrdLessThanEqual=188 ShiftRightLogical=194
    ShiftRightArithmetic=195 ShiftLeftLogical=196 BitwiseOr=197 BitwiseXor=198 BitwiseAnd=199
    Not=200 BitFieldSExtract=202 BitCount=205 ControlBarrier=224 AtomicAnd=240 AtomicOr=241
    LoopMerge=246 SelectionMerge=247 Label=248 Branch=249 BranchConditional=250 Return=253
    ReturnValue=254 GroupNonUniformShuffleXor=346 SDot=4450 TypeCooperativeMatrixKHR=4456
    CooperativeMatrixLoadKHR=4457 CooperativeMatrixStoreKHR=4458 CooperativeMatrixMulAddKHR=4459
""")

CAPABILITIES = _table("""
    Shader=1 Float16=9 Int64=11 Int16=22 Int8=39 GroupNonUniform=61 GroupNonUniformShuffle=65
    StorageBuffer16BitAccess=4433 StorageBuffer8BitAccess=4448 WorkgroupMemoryExplicitLayoutKHR=4428
    WorkgroupMemoryExplicitLayout8BitAccessKHR=4429 WorkgroupMemoryExplicitLayout16BitAccessKHR=4430
    BFloat16TypeKHR=5116 BFloat16CooperativeMatrixKHR=5118 VulkanMemoryModel=5345
    PhysicalStorageBufferAddresses=5347 DotProductInput4x8BitPacked=6018 DotProduct=6019
    CooperativeMatrixKHR=6022 DenormPreserve=4464 SignedZeroInfNanPreserve=4466 RoundingModeRTE=4467
""")

ENUMERANTS = _table("""
    LocalSize=17 DenormPreserve=4459 SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462 Input=1
    Uniform=2 Workgroup=4 Function=7 PushConstant=9 PhysicalStorageBuffer=5349 Block=2 ArrayStride=6
    BuiltIn=11 Aliased=20 NonWritable=24 Binding=33 DescriptorSet=34 Offset=35 NoContraction=42
    WorkgroupId=26 LocalInvocationId=27 PhysicalStorageBuffer64=5348 Vulkan=3 GLCompute=5 None=0
    Unroll=1 DontUnroll=2 Aligned=2 Nontemporal=4 NonPrivatePointer=32
""")

GLSL = _table("""
    RoundEven=2 FAbs=4 Floor=8 Exp2=29 Sqrt=31 UMin=38 SMin=39 UMax=41 SMax=42 Fma=50
""")
